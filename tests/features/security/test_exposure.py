import socket
import ssl

import httpx
import pytest
import trustme

from retoma import Client, InvalidArgument, Unavailable
from retoma_server import server as server_module
from retoma_server.exposure import is_loopback
from tests.features.security import app
from tests.support.processes import run_cli

SECRET = "s" * 24


class ReachedThePorts(Exception):
    pass


@pytest.fixture
def never_binds(monkeypatch):
    """Stops a server before it touches a port, so that no test listens beyond loopback."""

    def stop(*_):
        raise ReachedThePorts

    monkeypatch.setattr(server_module, "check_ports", stop)


@pytest.fixture
def pem(tmp_path):
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    blobs = {
        "ca": authority.cert_pem,
        "cert": issued.cert_chain_pems[0],
        "key": issued.private_key_pem,
        "other": trustme.CA().cert_pem,
    }
    for name, blob in blobs.items():
        blob.write_to_path(tmp_path / name)
    return tmp_path


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "0"])
async def test_leaving_loopback_takes_auth_or_an_explicit_flag(cluster, never_binds, host):
    with pytest.raises(InvalidArgument, match="add --auth, or --allow-unauthenticated"):
        await cluster.server(host=host)
    for consent in ("auth", "allow_unauthenticated"):
        with pytest.raises(ReachedThePorts):
            await cluster.server(host=host, **{consent: True})


@pytest.mark.parametrize(("setting", "flag"), [("port", "--port"), ("http_port", "--http-port")])
async def test_a_port_that_is_taken_during_the_start_is_named(cluster, monkeypatch, setting, flag):
    monkeypatch.setattr(server_module, "check_ports", lambda *_: None)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(InvalidArgument, match=f"port {port} .* is in use: .* with {flag}$"):
            await cluster.server(**{setting: port})


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2", "localhost", "::1"])
def test_loopback_has_several_names(host):
    assert is_loopback(host)


async def test_both_ports_speak_tls_and_nothing_else(cluster, pem):
    server = await cluster.server(
        tls_cert=pem / "cert", tls_key=pem / "key", auth=True, bootstrap_tokens=f"a:admin:{SECRET}"
    )
    client = await cluster.connect(server, tls=pem / "ca", token=SECRET)
    await cluster.worker(app, client=client)
    assert await client.execute(app.plain, "hello") == "hello"
    for tls in (False, pem / "other"):
        stranger = await cluster.connect(server, tls=tls, token=SECRET, patience=0)
        with pytest.raises(Unavailable, match="TLS"):
            await stranger.start(app.sleeping)

    trust = ssl.create_default_context(cafile=pem / "ca")
    async with httpx.AsyncClient(verify=trust, trust_env=False, timeout=30) as http:
        for path in ("healthz", "readyz", "metrics"):  # and with no token
            assert (await http.get(f"{server.http_url}/{path}")).status_code == 200
        with pytest.raises(httpx.TransportError):
            await http.get(f"http://127.0.0.1:{server.http_port}/healthz")


@pytest.mark.slow
async def test_an_untrusted_certificate_gets_one_message(cluster, pem):
    server = await cluster.server(tls_cert=pem / "cert", tls_key=pem / "key")
    refused = await run_cli("runs", "--address", server.address, "--tls", pem / "other")
    (message,) = refused.err.splitlines()
    assert refused.status == 1 and message.startswith("error: ") and "TLS" in message


@pytest.mark.parametrize(
    ("certificate", "key", "complaint"),
    [
        ("cert", None, "needs both"),
        ("missing", "key", "cannot be read.*--tls-cert"),
        ("other", "key", "not a certificate and its key"),
        ("key", "cert", "not a certificate and its key"),
    ],
)
async def test_bad_certificates_are_refused_at_start(cluster, pem, certificate, key, complaint):
    with pytest.raises(InvalidArgument, match=complaint):
        await cluster.server(tls_cert=pem / certificate, tls_key=key and pem / key)


def test_a_client_refuses_roots_that_are_not_pem(tmp_path):
    (roots := tmp_path / "roots.der").write_bytes(b"\x30\x82\x01\x0a")
    with pytest.raises(InvalidArgument, match="no certificate in PEM form"):
        Client(tls=roots)
