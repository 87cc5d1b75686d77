"""Decides what each option of a connection string means, and refuses what cannot be honoured."""

import configparser
import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from retoma._shared.errors import InvalidArgument
from retoma_server.store.postgres.connecting.syntax import BadOption, is_url, split

SSL_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")
AUTH_METHODS = frozenset({"password", "md5", "gss", "sspi", "scram-sha-256", "oauth", "none"})

# The options that are acted on, each with the variable that stands in for it.
_KNOWN = {
    "dbname": "PGDATABASE",
    "ssl_min_protocol_version": "PGSSLMINPROTOCOLVERSION",
    "ssl_max_protocol_version": "PGSSLMAXPROTOCOLVERSION",
    "channel_binding": "PGCHANNELBINDING",
    "require_auth": "PGREQUIREAUTH",
    "passfile": "PGPASSFILE",
    **{
        name: "PG" + name.upper()
        for name in (
            *("host", "hostaddr", "port", "user", "password", "connect_timeout", "service"),
            *("sslmode", "sslrootcert", "sslcert", "sslkey", "sslcrl", "sslcrldir", "sslsni"),
            *("sslcertmode", "sslnegotiation", "gssencmode", "gsslib", "krbsrvname", "requirepeer"),
        )
    },
    **dict.fromkeys(("ssl", "sslpassword", "pgbouncer", "tcp_user_timeout", "keepalives"), ""),
    **dict.fromkeys(("keepalives_idle", "keepalives_interval", "keepalives_count"), ""),
}
# These tune another driver, or choose what Retoma must choose itself. None protects anything.
_IGNORED = frozenset(
    {
        *("target_session_attrs", "load_balance_hosts", "client_encoding", "sslcompression"),
        *("fallback_application_name", "gssdelegation", "max_protocol_version"),
        *("connection_limit", "pool_timeout", "socket_timeout", "schema", "statement_cache_size"),
        *("prepared_statement_cache_size", "prepareThreshold", "supa", "uselibpqcompat"),
        *("targetServerType", "loadBalanceHosts", "currentSchema", "loginTimeout", "socketTimeout"),
    }
)
_JDBC_NAMES = {
    "channelBinding": "channel_binding",
    "gssEncMode": "gssencmode",
    "sslNegotiation": "sslnegotiation",
    "requireAuth": "require_auth",
    "connectTimeout": "connect_timeout",
    "tcpKeepAlive": "keepalives",
    "ApplicationName": "application_name",
}
_FOR_POSTGRES = ("application_name", "options")
# Other options go to Postgres as settings, which a pooler may drop without a word.
_PROTECTIVE = re.compile(r"ssl|tls|gss|krb|auth|scram|cert|crypt|bind|require|verif", re.IGNORECASE)
_SOCKET_FOLDERS = ("/run/postgresql", "/var/run/postgresql", "/tmp", "/private/tmp")
_YES, _NO = ("1", "true", "on", "yes"), ("0", "false", "off", "no")


class Host(NamedTuple):
    """Names one server. `name` is what its certificate must have, and `address` what is dialled."""

    name: str
    address: str
    port: int

    @property
    def is_socket(self) -> bool:
        return self.address.startswith("/")

    def __str__(self) -> str:
        is_v6 = ":" in self.address and not self.is_socket
        return f"[{self.address}]:{self.port}" if is_v6 else f"{self.address}:{self.port}"


class Keepalive(NamedTuple):
    """Holds TCP's timers, in seconds. Zero leaves one at the system's default."""

    enabled: bool
    idle: int
    interval: int
    probes: int
    unacknowledged: float


@dataclass(frozen=True)
class Target:
    """Holds all that a connection string says about where and how to connect."""

    hosts: tuple[Host, ...]
    sslmode: str
    channel_binding: str
    # The ways in which the server may ask this client to log in.
    auth_methods: frozenset[str]
    timeout: float
    keepalive: Keepalive
    # The string says that it leads through a transaction pooler.
    pooled: bool
    ignored: tuple[str, ...]
    # Options that look as if they had an effect, each with why it has none and with the remedy.
    warnings: tuple[tuple[str, str], ...]
    settings: Mapping[str, str] = field(repr=False)
    options: Mapping[str, str] = field(repr=False)

    @property
    def needs_tls(self) -> bool:
        return self.sslmode in ("require", "verify-ca", "verify-full")

    @property
    def location(self) -> str:
        """Say where the database is, without its credentials."""
        return f"{','.join(map(str, self.hosts))}/{self.options.get('dbname', '')}".rstrip("/")


def read_target(text: str, what: str = "the database URL") -> Target:
    try:
        return _target(*split(text), has_settings=is_url(text))
    except BadOption as error:
        raise InvalidArgument(f"{what} cannot be used: {error}") from None


def _target(given: dict[str, str], overruled: list[str], *, has_settings: bool) -> Target:
    given = _usual_names(given, has_settings)
    inherited = {name: os.environ[it] for name, it in _KNOWN.items() if os.environ.get(it)}
    # A string that names its host must not be led elsewhere by another program's PGSERVICE.
    if service := (given if "host" in given else inherited | given).get("service"):
        given = _service(service) | given
    if "host" in given:
        inherited.pop("hostaddr", None)  # or a forgotten variable would lead to another database
    options = inherited | given
    if _choice(options, "gssencmode", ("disable", "allow", "prefer", "require")) == "require":
        raise BadOption(
            "gssencmode=require asks for Kerberos encryption, which Retoma does not have: "
            "use sslmode=verify-full instead"
        )
    if "requirepeer" in options:
        raise BadOption("Retoma cannot check requirepeer: guard the socket's folder instead")
    if _choice(options, "sslcertmode", ("allow", "disable", "require")) == "require":
        raise BadOption(
            "Retoma cannot check sslcertmode=require: use clientcert in pg_hba.conf instead"
        )
    sslmode = _sslmode(options, names_root="sslrootcert" in given)
    binding = _choice(options, "channel_binding", ("disable", "prefer", "require"))
    if binding == "require" and sslmode == "disable":
        raise BadOption("channel_binding=require needs TLS: remove sslmode=disable")
    warnings = [
        (f"?{name}= has no effect, since what comes before the ? counts", "say it only there")
        for name in overruled
    ]
    if sslmode in ("allow", "prefer"):
        warnings += [
            (f"{name} has no effect with sslmode={sslmode}", "use sslmode=verify-full")
            for name in ("sslrootcert", "sslcrl", "sslcrldir")
            if name in options
        ]
    return Target(
        hosts=_hosts(options),
        sslmode=sslmode,
        channel_binding=binding,
        auth_methods=_auth_methods(options.get("require_auth", "")),
        timeout=_number(options, "connect_timeout", 0),
        keepalive=Keepalive(
            _switch(options, "keepalives", True),
            _number(options, "keepalives_idle", 5),
            _number(options, "keepalives_interval", 2),
            _number(options, "keepalives_count", 3),
            _number(options, "tcp_user_timeout", 10_000, most=2**31 - 1) / 1000,
        ),
        pooled=_switch(options, "pgbouncer", False),
        ignored=tuple(name for name in options if name in _IGNORED),
        warnings=tuple(warnings),
        settings={
            name: value
            for name, value in options.items()
            if name not in _KNOWN and name not in _IGNORED
        },
        options=options,
    )


def _usual_names(given: dict[str, str], has_settings: bool) -> dict[str, str]:
    """Return the options that have a value, spelled as libpq spells them."""
    given = {"dbname" if name == "database" else name: it for name, it in given.items()}
    for spelling, name in _JDBC_NAMES.items():
        if (value := given.pop(spelling, None)) and given.setdefault(name, value) != value:
            raise BadOption(f"{spelling} contradicts {name}: remove one")
    _check_names(given, has_settings)
    given = {name: value for name, value in given.items() if value}
    if "ssl" in given:
        given["sslmode"] = _mode_for_ssl(given.pop("ssl").lower(), given.get("sslmode"))
    return given


def _check_names(given: Mapping[str, str], has_settings: bool) -> None:
    previous = ""
    for name in given:
        if name not in _KNOWN and name not in _IGNORED and name not in _FOR_POSTGRES:
            # In a string with a badly quoted password, this would be the password's second half.
            hidden = previous.endswith("password") and not has_settings
            shown = "the option after its password" if hidden else f"the option {name!r:.60}"
            if _PROTECTIVE.search(name):
                raise BadOption(
                    f"Retoma does not know {shown}, and will not drop a security setting: "
                    "use libpq's options, such as sslmode and sslrootcert"
                )
            if not has_settings:
                raise BadOption(f"Retoma does not know {shown}: check the quoting, or remove it")
        previous = name


def _mode_for_ssl(ssl: str, sslmode: str | None) -> str:
    """Read `ssl=`, which drivers take as a yes, a no or a mode."""
    meant = "require" if ssl in _YES else "disable" if ssl in _NO else ssl
    if meant not in SSL_MODES:
        raise BadOption(f"ssl must be true, false or one of {', '.join(SSL_MODES)}")
    if sslmode in SSL_MODES and SSL_MODES.index(sslmode) < SSL_MODES.index(meant):
        raise BadOption(f"ssl={ssl} contradicts sslmode={sslmode}: remove one")
    return sslmode or meant


def _sslmode(options: Mapping[str, str], *, names_root: bool) -> str:
    is_system = options.get("sslrootcert") == "system"
    usual = "verify-full" if is_system else "verify-ca" if names_root else "prefer"
    mode = _choice(options, "sslmode", SSL_MODES) if "sslmode" in options else usual
    is_optional = mode in ("disable", "allow", "prefer")
    if is_system and is_optional and names_root:
        raise BadOption(f"sslrootcert=system contradicts sslmode={mode}: use sslmode=verify-full")
    if is_system and not is_optional:
        mode = "verify-full"  # anybody can get a certificate from a public authority
    if _choice(options, "sslnegotiation", ("postgres", "direct")) == "direct" and is_optional:
        raise BadOption("sslnegotiation=direct needs sslmode=require or stricter")
    if not _switch(options, "sslsni", True) and mode == "verify-full":
        raise BadOption("Retoma cannot check a host's name without sending it: remove sslsni")
    return mode


def _hosts(options: Mapping[str, str]) -> tuple[Host, ...]:
    names, addresses, ports = (
        options[it].split(",") if it in options else [] for it in ("host", "hostaddr", "port")
    )
    if not (names or addresses):
        names = [*(() if sys.platform == "win32" else _SOCKET_FOLDERS), "localhost"]
    names, addresses = names or addresses, addresses or names
    if len(ports) < 2:
        ports = (ports or [""]) * len(names)
    if not len(names) == len(addresses) == len(ports):
        raise BadOption(
            "its lists of hosts, addresses and ports differ in length: give one of each"
        )
    hosts, usual_port = [], os.environ.get("PGPORT") or "5432"
    for name, address, port in zip(names, addresses, ports, strict=True):
        # asyncpg also takes `?host=name:port` and `?host=[::1]:port`.
        if both := re.fullmatch(r"(?:([\w.-]+)|\[(.+)\])(?::([0-9]+))?", address):
            bare = both[1] or both[2]
            name, address, port = bare if name == address else name, bare, both[3] or port
        if not (re.fullmatch(r"[0-9]{1,5}", port := port or usual_port) and 0 < int(port) < 65536):
            raise BadOption("its port must be a number from 1 to 65535")
        address = address or name or "localhost"
        hosts.append(Host(name or address, address, int(port)))
    return tuple(hosts)


def _auth_methods(text: str) -> frozenset[str]:
    listed = text.split(",") if text else []
    barred = {it[1:] for it in listed if it.startswith("!")}
    allowed = {it for it in listed if not it.startswith("!")}
    if (barred and allowed) or not barred | allowed <= AUTH_METHODS:
        raise BadOption(
            f"require_auth must list some of {', '.join(sorted(AUTH_METHODS))}, "
            "with a ! before all of them or before none"
        )
    return frozenset(allowed or AUTH_METHODS - barred)


def _service(name: str) -> dict[str, str]:
    path = os.environ.get("PGSERVICEFILE") or os.path.expanduser("~/.pg_service.conf")
    services = configparser.ConfigParser(interpolation=None)
    try:
        services.read_string(Path(path).read_text(encoding="utf-8"))
        options = dict(services[name])
    except (OSError, KeyError, UnicodeError, configparser.Error):
        raise BadOption(f"{path} has no service {name!r:.60}: check PGSERVICEFILE") from None
    return _usual_names(options, has_settings=False)


def _choice(options: Mapping[str, str], name: str, choices: Sequence[str]) -> str:
    """Return an option that must be one of `choices`. The first is its default."""
    if (value := options.get(name, choices[0]).replace("_", "-")) not in choices:
        raise BadOption(f"{name} must be one of {', '.join(choices)}")
    return value


def _switch(options: Mapping[str, str], name: str, usual: bool) -> bool:
    if name in options and options[name].lower() not in _YES + _NO:
        raise BadOption(f"{name} must be true or false")
    return options[name].lower() in _YES if name in options else usual


def _number(options: Mapping[str, str], name: str, usual: int, most: int = 32767) -> int:
    text = options.get(name, str(usual))
    if not re.fullmatch(r"[0-9]{1,10}", text) or int(text) > most:
        raise BadOption(f"{name} must be a whole number from 0 to {most}")
    return int(text)
