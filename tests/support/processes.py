"""Real `retoma` processes on loopback, to be killed, frozen and restarted.

server = await processes.server("--lease", "2")
worker = await processes.worker("tests.some.app", "--concurrency", "4")
run = await processes.client().start("some_workflow")
server.kill()
await server.start()                       # on the same ports
done = await processes.cli("show", run.id)  # done.status, done.out, done.err, done.json
"""

import asyncio
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from retoma import Client
from tests.support.paths import ROOT
from tests.support.waiting import until

RETOMA = (sys.executable, "-m", "retoma_server")
_START_TIMEOUT = 60

_given_ports = set()
# Each of pytest's workers has its own, since a port is free until its process has started.
_PORTS = range(
    10000 + int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw")),
    20000,
    int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1")),
)


def free_port():
    """Below the ports of outgoing connections, which could take it during a restart."""
    while True:
        port = secrets.choice(_PORTS)
        if port not in _given_ports:
            with suppress(OSError), socket.create_server(("127.0.0.1", port)):
                _given_ports.add(port)
                return port


def environment(extra=None):
    """This process's variables, without the flags that the developer may have set."""
    kept = ("RETOMA_POSTGRES_BINARIES", "RETOMA_CACHE_DIR")
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name in kept or not name.startswith(("RETOMA_", "ANTHROPIC_"))
    }
    return inherited | {name: str(value) for name, value in (extra or {}).items()}


@dataclass
class Finished:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


async def run_cli(
    *words, stdin=b"", env=None, cwd=ROOT, program=RETOMA, errors="strict"
) -> Finished:
    """Run one command to its end."""
    process = await asyncio.create_subprocess_exec(
        *program,
        *map(str, words),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=environment(env),
        cwd=cwd,
    )
    try:
        out, err = await process.communicate(stdin.encode() if isinstance(stdin, str) else stdin)
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    return Finished(process.returncode, out.decode(errors=errors), err.decode(errors=errors))


class Process:
    """`command` and `env` may be changed between starts. Both output streams go to `log`."""

    def __init__(self, command, log_path, *, env=None, cwd=ROOT, ready=None):
        self.command = [str(word) for word in command]
        self.env = dict(env or {})
        self.cwd = cwd
        self.log_path = log_path
        self._ready_text = ready
        self._log_start = 0
        self._popen = None

    @property
    def pid(self):
        return self._popen.pid

    @property
    def alive(self):
        return self._popen is not None and self._popen.poll() is None

    @property
    def log(self):
        """The output of all its starts."""
        return self.log_path.read_text(errors="replace")

    def spawn(self):
        """Start it without waiting until it is ready."""
        assert not self.alive, "it is running already"
        with open(self.log_path, "ab") as log:
            self._log_start = log.tell()
            self._popen = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment(self.env),
                cwd=self.cwd,
            )
        return self

    async def start(self):
        return await self.spawn().until_ready()

    async def until_ready(self):
        async def ready():
            assert self.alive, f"{self.command} ended with {self._popen.returncode}:\n{self.log}"
            return await self._is_ready()

        await until(ready, timeout=_START_TIMEOUT, pause=0.03)
        return self

    async def until_logged(self, text):
        """Wait for `text` in the output of the latest start."""
        await until(lambda: self._has_logged(text), timeout=_START_TIMEOUT, pause=0.03)

    def send(self, number):
        self._popen.send_signal(number)

    def kill(self):
        """kill -9. It is gone when this returns."""
        if self._popen is not None:
            self._popen.kill()
            self._popen.wait()

    def freeze(self):
        self.send(signal.SIGSTOP)

    def thaw(self):
        self.send(signal.SIGCONT)

    async def terminate(self):
        """SIGTERM. Returns the exit status."""
        self.send(signal.SIGTERM)
        return await self.wait()

    async def wait(self):
        await until(lambda: not self.alive, timeout=_START_TIMEOUT)
        return self._popen.returncode

    async def restart(self):
        self.kill()
        return await self.start()

    def _has_logged(self, text):
        return text.encode() in self.log_path.read_bytes()[self._log_start :]

    async def _is_ready(self):
        return self._ready_text is None or self._has_logged(self._ready_text)


class ServerProcess(Process):
    def __init__(self, command, log_path, **options):
        self.port, self.http_port = free_port(), free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.http_url = f"http://127.0.0.1:{self.http_port}"
        ports = ["--port", self.port, "--http-port", self.http_port]
        super().__init__([*command, *ports], log_path, **options)

    async def _is_ready(self):
        if self._ready_text is not None:
            return await super()._is_ready()
        try:
            reader, writer = await asyncio.open_connection("127.0.0.1", self.http_port)
            try:
                writer.write(
                    f"GET /readyz HTTP/1.0\r\nHost: 127.0.0.1:{self.http_port}\r\n\r\n".encode()
                )
                return b" 200 " in await reader.readline()
            finally:
                writer.close()
        except OSError:
            return False


class Processes:
    """Whatever is started here is killed when the `async with` ends.

    Processes run in the repository's root, so an app may be a module under `tests`. With
    `wait=False` one is only spawned: `await process.until_ready()` later, to start many at once.
    """

    def __init__(self, database_url, directory):
        self.database_url = database_url
        self.directory = Path(directory)
        self.servers = []
        self._all = []
        self._clients = []

    @property
    def address(self):
        """Of all the servers."""
        return ",".join(server.address for server in self.servers)

    async def server(self, *flags, database_url=None, wait=True, **options) -> ServerProcess:
        """With `ready="serving"`, it counts as ready when it logs so, and /readyz is not asked."""
        command = [*RETOMA, "server", "--database-url", database_url or self.database_url, *flags]
        self.servers.append(server := ServerProcess(command, self._log("server"), **options))
        return await self._begin(server, wait)

    async def dev(self, *words, program=RETOMA, wait=True, **options) -> ServerProcess:
        command = [*program, "dev", *words, "--data", self.directory / "data"]
        options.setdefault("ready", "Ctrl-C")
        self.servers.append(dev := ServerProcess(command, self._log("dev"), **options))
        return await self._begin(dev, wait)

    async def worker(self, *apps_and_flags, address=None, wait=True, **options) -> Process:
        """It is ready once it has joined a server, which it logs at the level `info`."""
        command = [*RETOMA, "worker", *apps_and_flags, "--address", address or self.address]
        options["env"] = {"RETOMA_PATIENCE": _START_TIMEOUT} | (options.get("env") or {})
        options.setdefault("ready", "working")
        return await self._begin(Process(command, self._log("worker"), **options), wait)

    async def program(self, *command, wait=True, **options) -> Process:
        """Any other program. `ready` is a text that it prints once it is ready."""
        return await self._begin(Process(command, self._log("program"), **options), wait)

    def client(self, address=None, **options) -> Client:
        self._clients.append(client := Client(address or self.address, **options))
        return client

    async def cli(self, *words, env=None, **options) -> Finished:
        """Run a command against these servers."""
        env = {"RETOMA_ADDRESS": self.address, "RETOMA_PATIENCE": 30} | (env or {})
        return await run_cli(*words, env=env, **options)

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        for process in self._all:
            process.kill()
            # pytest shows this if the test has failed.
            print(f"--- {process.log_path.name}\n{process.log[-4000:]}")
        for client in self._clients:
            await client.close()

    def _log(self, kind):
        return self.directory / f"{kind}-{len(self._all) + 1}.log"

    async def _begin(self, process, wait):
        self._all.append(process.spawn())
        return await process.until_ready() if wait else process
