"""The strings that providers print, with a local Postgres in place of each host."""

import socket
from datetime import UTC, datetime, timedelta

import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import (
    BestAvailableEncryption,
    Encoding,
    PrivateFormat,
    load_pem_private_key,
)

from retoma import InvalidArgument, RetomaError
from retoma_server.store.postgres.connecting.connector import Connector
from retoma_server.store.postgres.connecting.target import read_target
from retoma_server.store.postgres.database import Database
from tests.support.hosted import PASSWORD

URL = "postgresql://{name}:{password}@localhost:{port}/{name}"
KEYWORDS = "host=localhost port={port} dbname={name} user={name} password={password}"
ADO = "Server=localhost;Database={name};Port={port};User Id={name};Password={password};"
SECURE = {
    "RDS": KEYWORDS + " sslrootcert={root} sslmode=verify-full",
    "RDS, a URL": URL + "?sslmode=verify-full&sslrootcert={root}",
    "RDS, no options": URL,
    "Cloud SQL": "sslmode=verify-ca sslrootcert={root} \\\n  hostaddr=127.0.0.1 \\\n  port={port} "
    "user={name} dbname={name} password='{password}'",
    "Cloud SQL, by name": KEYWORDS + " hostaddr=127.0.0.1 sslmode=verify-full sslrootcert={root}",
    "Azure": KEYWORDS + " sslmode=require",
    "Azure, ADO.NET": ADO + "Ssl Mode=Require;",
    "Azure, verified": ADO + 'SSL Mode=VerifyFull; Root Certificate="{root}"',
    "Azure, JDBC": "jdbc:postgresql://localhost:{port}/{name}?user={name}&password={password}"
    "&sslmode=require",
    "Neon": URL + "?sslmode=require&channel_binding=require",
    "Neon, JDBC": "jdbc:postgresql://localhost:{port}/{name}?user={name}&password={password}"
    "&sslmode=require&channelBinding=require",
    "Neon, verified": URL + "?sslmode=verify-full",
    "Neon, system roots": URL + "?sslrootcert=system&connect_timeout=10",
    "Supabase": URL.replace("postgresql", "postgres") + "?sslmode=require&supa=base-pooler.x",
    "Supabase, Prisma": URL + "?pgbouncer=true&connection_limit=1&schema=public",
    "SQLAlchemy": URL.replace("://", "+asyncpg://") + "?ssl=require",
    "ssl=true": URL + "?ssl=true&gssencmode=disable&target_session_attrs=read-write",
    "keepalives": URL + "?keepalives=1&keepalives_idle=30&gssencmode=prefer",
    "require_auth": URL + "?require_auth=scram-sha-256&sslmode=require&sslsni=0",
    "allow": URL + "?sslmode=allow",
    "prefer binding": URL + "?channel_binding=prefer",
}
SOCKETS = {
    "host": "postgresql+psycopg2://{name}:{password}@/{name}?host={sockets}&port={port}",
    "beside localhost": URL + "?host={sockets}",
    "unix_sock": "postgresql+pg8000://{name}:{password}@/{name}?unix_sock={sockets}/.s.PGSQL.{port}",
    "keywords": KEYWORDS.replace("localhost", "{sockets}"),
}


def filled(form, hosted, **values):
    return form.format(**{"password": PASSWORD, **vars(hosted), **values})


async def value_of(text, query="SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"):
    connection = await Connector(text).connect()
    try:
        return await connection.fetchval(query)
    finally:
        connection.terminate()


async def refusal_of(text):
    with pytest.raises(RetomaError) as refusal:
        await Database(text).open(migrate=False)
    assert PASSWORD not in str(refusal.value)
    return str(refusal.value)


@pytest.mark.parametrize("form", SECURE)
async def test_a_providers_string_connects_with_tls(hosted, form, monkeypatch):
    if form in ("Neon, verified", "Neon, system roots"):
        monkeypatch.setenv("SSL_CERT_FILE", str(hosted.root))
    assert await value_of(filled(SECURE[form], hosted)) is True


@pytest.mark.parametrize("form", SOCKETS)
async def test_cloud_sqls_socket(hosted, form):
    assert await value_of(filled(SOCKETS[form], hosted), "SELECT inet_client_addr() IS NULL")


@pytest.mark.parametrize("suffix", ["@server", ".projectref"])
async def test_a_user_that_names_its_server(hosted, suffix):
    name = await hosted.tenant(suffix=suffix)
    url = f"postgres://{name}:{PASSWORD}@localhost:{hosted.port}/postgres"
    for text in (url, filled(KEYWORDS, hosted, name=name), filled(ADO, hosted, name=name)):
        assert await value_of(text, "SELECT current_user") == name


@pytest.mark.parametrize(
    "text",
    [
        "postgresql://u:a%20'b;%2F%3F#[+@localhost/d",
        r"host=localhost password='a \'b;/?#[+' user=u",
        r"host=localhost password=a\ 'b;/?#[+ user=u",
        'Host=localhost;Password="a \'b;/?#[+";Username=u',
    ],
)
def test_an_awkward_password(text):
    assert read_target(text).options["password"] == "a 'b;/?#[+"
    assert "#" not in repr(read_target(text))


async def test_jdbcs_spellings_mean_what_libpqs_do(hosted):
    query = "ApplicationName=x&connectTimeout=7&tcpKeepAlive=false&targetServerType=primary"
    query += "&currentSchema=public"
    url = hosted.url(hosted.name, f"{query}&sslNegotiation=postgres&gssEncMode=allow")
    target = read_target(url)
    assert (target.timeout, target.keepalive.enabled) == (7, False)
    assert await value_of(url, "SHOW application_name") == "x"


async def test_options_reach_postgres_and_the_socket(hosted):
    query = "options=-c%20lock_timeout%3D7s&work_mem=9MB&application_name=x&keepalives_idle=44"
    connection = await Connector(hosted.url(hosted.name, query)).connect()
    shown = [await connection.fetchval(f"SHOW {it}") for it in ("lock_timeout", "work_mem")]
    assert (*shown, connection.get_settings().application_name) == ("7s", "9MB", "x")
    connected = connection._transport.get_extra_info("socket")
    assert connected.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
    assert connected.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) == 44
    with pytest.raises(TimeoutError):  # which cancels the statement over a second connection
        await connection.execute("SELECT pg_sleep(100)", timeout=0.01)
    assert await connection.fetchval("SELECT 1") == 1
    connection.terminate()


@pytest.mark.parametrize(
    ("query", "said"),
    [
        ("gssencmode=require", "Kerberos encryption"),
        ("requirepeer=postgres", "cannot check requirepeer"),
        ("sslcertmode=require", "cannot check sslcertmode"),
        ("sslaccept=strict", "will not drop a security setting"),
        ("sslfactory=org.example.Factory", "will not drop a security setting"),
        ("channelBinding=require&sslmode=disable", "needs TLS"),
        ("channel_binding=require&channelBinding=disable", "contradicts"),
        ("gssEncMode=require", "Kerberos encryption"),
        ("requireAuth=md5", "require_auth does not allow"),
        ("sslmode=requir", "sslmode must be one of"),
        ("ssl=true&sslmode=disable", "contradicts"),
        ("sslrootcert=system&sslmode=prefer", "contradicts"),
        ("channel_binding=require&sslmode=disable", "needs TLS"),
        ("sslmode=require&sslcrl=x.pem", "needs sslrootcert"),
        ("sslmode=verify-ca", "needs a root certificate"),
        ("sslmode=verify-full", "no root file is given"),
        ("sslmode=verify-full&sslrootcert=/no/root.pem", "/no/root.pem, which cannot be read"),
        ("sslmode=verify-full&sslrootcert={root}&host=127.0.0.1", "connect by the name"),
        ("sslmode=require&sslrootcert={other}", "current bundle"),
        ("sslrootcert={other}", "current bundle"),
        ("sslmode=disable", "pg_hba.conf"),
        ("require_auth=md5", "require_auth does not allow"),
        ("require_auth=!scram-sha-256", "require_auth does not allow"),
        ("channel_binding=require&host={sockets}", "needs TLS"),
        ("channel_binding=require&password=wrong", "check the user and the password"),
        ("password=wrong", "check the user and the password"),
        ("dbname=missing", "create the database"),
        ("colour=red", "remove or correct that option"),
        ("connect_timeout=soon", "whole number"),
        ("port=70000", "from 1 to 65535"),
    ],
)
async def test_a_refusal_names_the_real_cause(hosted, tmp_path, query, said):
    trustme.CA().cert_pem.write_to_path(other := tmp_path / "other.pem")
    url = "postgresql://?host=localhost&port={port}&user={name}&password={password}&dbname={name}"
    assert said in await refusal_of(filled(f"{url}&{query}", hosted, other=other))


@pytest.mark.parametrize(
    "text",
    [
        "postgresql://u:half/secret@localhost/d",
        "postgresql://u:12/secret@localhost/d",
        "postgresql://u:12?secret=x@localhost/d",
        "postgresql://u:secret",
        "host=localhost password=half secret",
        "host=localhost password=half secret=x",
        "host=localhost password='secret",
        "Host=localhost;Password=half;secret=x",
        "mysql://u:secret@localhost/d",
    ],
)
def test_a_malformed_string_is_never_quoted(text):
    with pytest.raises(InvalidArgument) as refusal:
        read_target(text)
    assert "secret" not in str(refusal.value)


async def test_a_server_without_tls_is_refused_if_tls_is_asked_for(database_url):
    for query in ("ssl=true", "sslmode=require", "channel_binding=require"):
        assert "needs TLS" in await refusal_of(f"{database_url}?{query}")


async def test_prefer_goes_without_tls_where_only_that_is_admitted(hosted):
    name = await hosted.tenant(role="IN ROLE plain")
    assert await value_of(hosted.url(name)) is False
    assert "pg_hba.conf" in await refusal_of(hosted.url(name, "channel_binding=require"))


async def test_a_client_certificate(hosted, tmp_path):
    name, pair = await hosted.tenant(role="IN ROLE cert"), hosted.authority.issue_cert("client")
    pair.cert_chain_pems[0].write_to_path(certificate := tmp_path / "client-cert.pem")
    (key := tmp_path / "client-key.pem").write_bytes(
        load_pem_private_key(pair.private_key_pem.bytes(), None).private_bytes(
            Encoding.PEM, PrivateFormat.PKCS8, BestAvailableEncryption(b"phrase")
        )
    )
    text = filled(SECURE["Cloud SQL"], hosted, name=name)
    assert await value_of(f"{text} sslcert={certificate} sslkey={key} sslpassword=phrase")
    assert "sslpassword" in await refusal_of(f"{text} sslcert={certificate} sslkey={key}")
    assert "client certificate" in await refusal_of(text)


async def test_a_revoked_certificate(hosted, tmp_path):
    root = x509.load_pem_x509_certificate(hosted.root.read_bytes())
    key = load_pem_private_key(hosted.authority.private_key_pem.bytes(), None)
    served = (hosted.postgres.data_dir / "cluster/server.crt").read_bytes()
    past, path = datetime.now(UTC) - timedelta(1), tmp_path / "revoked.pem"
    url = hosted.url(hosted.name, f"sslrootcert={hosted.root}&sslcrl={path}")

    def revoke(serial):
        entry = x509.RevokedCertificateBuilder(serial, past).build()
        revoked = x509.CertificateRevocationListBuilder(root.subject, past, past + timedelta(2))
        signed = revoked.add_revoked_certificate(entry).sign(key, SHA256())
        path.write_bytes(signed.public_bytes(Encoding.PEM))

    revoke(1)
    assert await value_of(url)
    revoke(x509.load_pem_x509_certificate(served).serial_number)
    assert "certificate revoked" in await refusal_of(url)


async def test_variables_the_service_file_and_the_password_file(hosted, tmp_path, monkeypatch):
    name = await hosted.tenant(role="IN ROLE clear")
    (tmp_path / ".pgpass").write_text(f"other:*:*:*:wrong\nlocalhost:*:*:*:{PASSWORD}\n")
    (tmp_path / ".pgpass").chmod(0o600)
    (tmp_path / ".pg_service.conf").write_text(f"[app]\nhost=localhost\nport={hosted.port}\n")
    assert await value_of(f"service=app user={name}")
    monkeypatch.setenv("PGCHANNELBINDING", "require")
    assert "offers no channel binding" in await refusal_of(f"service=app user={name}")
    assert await value_of(f"service=app user={hosted.name}")


def test_a_service_can_ask_for_tls_as_a_string_does(tmp_path):
    (tmp_path / ".pg_service.conf").write_text("[app]\nhost=localhost\nssl=true\ndatabase=a\n")
    target = read_target("service=app")
    assert (target.sslmode, target.location) == ("require", "localhost:5432/a")
