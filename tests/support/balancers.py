"""Real nginx and HAProxy on loopback, with the configurations in `deploy/proxies/`.

balancer = Balancer("nginx", directory)      # its addresses are known from here on
await balancer.start(processes, servers)
client = processes.client(balancer.address, tls=balancer.tls)
"""

import asyncio
import re
import shutil
import ssl
from pathlib import Path

import trustme

from tests.support.paths import ROOT
from tests.support.processes import free_port
from tests.support.waiting import until

KINDS = ("nginx", "haproxy")
_FILES = {"nginx": "nginx.conf", "haproxy": "haproxy.cfg"}
_SETTINGS_TO_TUNE = re.compile(
    r"^ *(client_max_body_size|client_body_timeout|http2_max_\w+|keepalive_requests"
    r"|\w+_(read|send)_timeout|proxy_\w*buffering)\b.*\n",
    re.MULTILINE,
)


class Balancer:
    """`changes` maps texts of the shipped file to others. A `stock` nginx is not tuned."""

    def __init__(self, kind, directory, *, tls=True, stock=False, changes=None):
        self.kind, self._stock, self._changes = kind, stock, changes or {}
        self.port, self.http_port = free_port(), free_port()
        self.directory = Path(directory) / f"{kind}-{self.port}"
        self.directory.mkdir()
        self.address = f"127.0.0.1:{self.port}"
        self.http_url = f"{'https' if tls else 'http'}://127.0.0.1:{self.http_port}/retoma"
        # For a client's `tls=`: the file of the authority that it must trust.
        self.tls = self._make_certificate() if tls else None

    @property
    def ssl_context(self):
        return ssl.create_default_context(cafile=self.tls) if self.tls else True

    async def start(self, processes, servers):
        """Each server has an `address` and an `http_port`. Returns once the balancer listens."""
        self.process = await processes.program(*self.command(servers))
        await until(self._is_listening, timeout=30)
        return self

    async def restart(self):
        """Cut every connection, as a restart or a limit on their age does."""
        await self.process.restart()
        await until(self._is_listening, timeout=30)

    def command(self, servers):
        """Write the configuration for these servers, and return the command that serves it."""
        program = shutil.which(self.kind) or shutil.which(self.kind, path="/usr/sbin")
        assert program, f"This test needs {self.kind}: install your system's package of that name."
        path = self.directory / _FILES[self.kind]
        path.write_text(self._configuration(servers))
        if self.kind == "haproxy":
            return [program, "-db", "-f", path]
        return [program, "-e", "stderr", "-c", path, "-g", "daemon off; master_process off;"]

    def _configuration(self, servers):
        text = (ROOT / "deploy/proxies" / _FILES[self.kind]).read_text()
        for old, new in self._changes.items():
            assert old in text, old
            text = text.replace(old, new)
        if self._stock:
            text = _SETTINGS_TO_TUNE.sub("", text)
        if not self.tls:
            text = re.sub(r" *ssl_certificate.*\n| ssl crt \S+ alpn h2,http/1.1", "", text)
            text = re.sub(r"ssl crt \S+ alpn h2", "proto h2", text).replace(" ssl", "")
        text = re.sub(r".*retoma-2:.*\n", "", text)
        text = re.sub(r".*retoma-1:.*\n", lambda line: _for_each(line[0], servers), text)
        text = re.sub(r"(listen |bind ):?7466", rf"\g<1>{self.address}", text)
        text = re.sub(r"(listen |bind ):?443", rf"\g<1>127.0.0.1:{self.http_port}", text)
        # Whoever runs the tests may write only here, and open only so many files.
        scratch = "".join(
            f"{use}_temp_path {self.directory};"
            for use in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        )
        text = text.replace("\nhttp {", "\nhttp {" + scratch)
        text = re.sub(r"\b(worker_connections|maxconn) 8192", r"\1 400", text)
        return re.sub("/etc/retoma/tls|/run", str(self.directory), text)

    def _make_certificate(self):
        authority = trustme.CA()
        issued = authority.issue_cert("127.0.0.1", "localhost")
        issued.cert_chain_pems[0].write_to_path(self.directory / "cert.pem")
        issued.private_key_pem.write_to_path(self.directory / "key.pem")
        issued.private_key_and_cert_chain_pem.write_to_path(self.directory / "both.pem")
        authority.cert_pem.write_to_path(path := self.directory / "authority.pem")
        return path

    async def _is_listening(self):
        assert self.process.alive, self.process.log
        try:
            _, writer = await asyncio.open_connection("127.0.0.1", self.port)
        except OSError:
            return False
        writer.close()
        return True


def _for_each(line, servers):
    return "".join(
        line.replace("retoma-1:7466", server.address)
        .replace("retoma-1:7467", f"127.0.0.1:{server.http_port}")
        .replace("port 7467", f"port {server.http_port}")
        .replace("server one", f"server s{number}")
        for number, server in enumerate(servers)
    )
