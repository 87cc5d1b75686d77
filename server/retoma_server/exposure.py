"""Guards a server's ports with the loopback rule, and loads their TLS certificate."""

import socket
import ssl
from dataclasses import dataclass, field
from ipaddress import ip_address
from pathlib import Path

import grpc

from retoma._shared.errors import InvalidArgument


def is_loopback(host: str) -> bool:
    try:
        found = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return False
    return all(ip_address(entry[4][0]).is_loopback for entry in found)


def require_loopback(host: str) -> None:
    if not is_loopback(host):
        raise InvalidArgument(
            f"--host {host!r} is not a loopback address, and without authentication whoever "
            "reaches it can read and steer every run: add --auth, or --allow-unauthenticated "
            "if something else guards both ports"
        )


@dataclass(frozen=True, slots=True)
class Tls:
    """Holds one certificate, in the form that each port needs."""

    rpc: grpc.ServerCredentials = field(repr=False)
    http: ssl.SSLContext = field(repr=False)


def load_tls(certificate: Path | None, key: Path | None) -> Tls | None:
    if certificate is None and key is None:
        return None
    if certificate is None or key is None:
        raise InvalidArgument("TLS needs both --tls-cert and --tls-key: give the other too")
    pair = _read(key, "--tls-key"), _read(certificate, "--tls-cert")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        # The empty password refuses an encrypted key, where none would prompt on the terminal.
        context.load_cert_chain(certificate, key, password="")
    except ssl.SSLError:
        raise InvalidArgument(
            f"{certificate} and {key} are not a certificate and its key: "
            "give both as PEM, and the key without a passphrase"
        ) from None
    return Tls(grpc.ssl_server_credentials([pair]), context)


def _read(path: Path, flag: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise InvalidArgument(f"{path} cannot be read ({error.strerror}): check {flag}") from None
