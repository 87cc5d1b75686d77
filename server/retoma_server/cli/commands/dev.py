"""Implements `retoma dev`, which runs Postgres, a server and a worker.

The worker is a child process. The app's code may then block its loop, crash, or sit at a
breakpoint, and the server and the console go on.
"""

import asyncio
import json
import shlex
import socket
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import structlog
from cyclopts import Parameter

from retoma._client.transport import DEFAULT_ADDRESS
from retoma._shared.errors import RetomaError
from retoma_server import exposure
from retoma_server.cli.commands.dev_worker import GRACE
from retoma_server.cli.commands.serve import checked_settings
from retoma_server.cli.flags import flags_of
from retoma_server.cli.lifetime import forever, run, settle, until_signalled
from retoma_server.cli.output.logs import USUAL_LOGS, Logs
from retoma_server.cli.output.screen import Screen
from retoma_server.embedded import EmbeddedPostgres
from retoma_server.server import Server, Settings, check_ports

_log = structlog.get_logger("retoma.dev")

_RESTART_PAUSE = 1.0
_FOR_PRODUCTION = (
    "database_url",
    "listen_url",
    "listen",
    "auth",
    "bootstrap_tokens",
    "tls_cert",
    "tls_key",
)

if TYPE_CHECKING:
    DevFlags = object
else:
    DevFlags = flags_of(Settings, without=_FOR_PRODUCTION)
_USUAL_FLAGS = DevFlags()


def dev(
    *apps: Annotated[str, Parameter(name="APP")],
    data: Path = Path(".retoma"),
    queue: str | None = None,
    concurrency: int = 500,
    build: str = "dev",
    verify: bool = True,
    flags: DevFlags = _USUAL_FLAGS,
    logs: Logs = USUAL_LOGS,
) -> None:
    """Run Postgres, a server and a worker for development, until Ctrl-C.

    Parameters
    ----------
    apps
        Python files or module names. With none, there is no worker.
    data
        Where runs are kept between starts.
    queue
        Serve everything on this queue. By default each function is served on its own.
    concurrency
        How many activities run at once.
    build
        What pinned workflows are pinned to. It outlasts edits, so that their runs go on.
    verify
        Replay each run as it goes, and block it if its code is not deterministic.
    """
    settings = checked_settings(flags, "")
    if not settings.allow_unauthenticated:
        exposure.require_loopback(settings.host)
    check_ports(settings.host, settings.port, settings.http_port)
    logs.configure()
    work = {"queue": queue, "concurrency": concurrency, "build": build, "verify": verify}
    with ExitStack() as stack:
        worker = None
        if apps:
            # First, so that an app that cannot be imported leaves nothing on the disk.
            worker = _Worker({"apps": apps, "work": work, "logs": vars(logs)})
            stack.callback(worker.stop)
            run(worker.load())
        postgres = EmbeddedPostgres(data)
        is_new = not postgres.data_dir.exists()
        stack.enter_context(postgres)
        if is_new:
            (postgres.data_dir / ".gitignore").write_text("*\n")
        # Else the driver follows PGSSLMODE, and reads keys from a home that may be another user's.
        settings = replace(settings, database_url=f"{postgres.url}?sslmode=disable")
        run(until_signalled(_serve(settings, worker, postgres.data_dir)))


async def _serve(settings: Settings, worker: "_Worker | None", data: Path) -> None:
    async with Server(settings) as server:
        address = server.address.replace("0.0.0.0:", "127.0.0.1:").replace("[::]:", "[::1]:")
        try:
            workflows = {} if worker is None else await worker.join(address)
            settle()
            _welcome(address, server.http_url, data, workflows, has_worker=worker is not None)
            while worker is not None:
                status = await worker.ended()
                await asyncio.sleep(_RESTART_PAUSE)
                _log.error("the worker has ended, and is started again", status=status)
                await worker.load()
                await worker.join(address)
            await forever()
        finally:
            if worker is not None:
                await asyncio.to_thread(worker.stop)  # the server must still hear its goodbye


class _Worker:
    """Controls the worker's process, which lives as long as the socket to it is open."""

    def __init__(self, plan: dict[str, Any]) -> None:
        self._plan = plan
        self._process: subprocess.Popen[bytes] | None = None

    async def load(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        with theirs:
            module = f"{__package__}.dev_worker"
            self._process = subprocess.Popen(  # noqa: ASYNC220 (it outlives this event loop)
                [sys.executable, "-P", "-m", module, str(theirs.fileno()), json.dumps(self._plan)],
                pass_fds=[theirs.fileno()],
            )
        await self._answer()

    async def join(self, address: str) -> dict[str, list[str]]:
        """Tell the worker to join, and return its workflows with their required parameters."""
        self._socket.sendall(f"{address}\n".encode())
        return dict((await self._answer())["workflows"])

    async def ended(self) -> int | None:
        await self._read_line()
        return await asyncio.to_thread(self.stop)

    def stop(self) -> int | None:
        if self._process is None:
            return None
        self._socket.close()
        try:
            return self._process.wait(GRACE + 5)
        except subprocess.TimeoutExpired:
            self._process.kill()
            return self._process.wait()

    async def _answer(self) -> Any:
        if not (line := await self._read_line()):
            status = await asyncio.to_thread(self.stop)
            raise RetomaError(f"the app's worker ended with status {status} as it started")
        if "error" in (answer := json.loads(line)):
            raise RetomaError(answer["error"])
        return answer

    async def _read_line(self) -> bytes:
        line = b""
        while not line.endswith(b"\n"):
            try:
                more = await asyncio.get_running_loop().sock_recv(self._socket, 65536)
            except ConnectionError:
                more = b""
            if not more:
                return b""
            line += more
        return line


def _welcome(
    address: str, console: str, data: Path, workflows: dict[str, list[str]], *, has_worker: bool
) -> None:
    screen = Screen()
    screen.heading("Retoma is running.")
    facts = {"Console": console, "gRPC": address, "Data": str(data)}
    if workflows:
        facts["Workflows"] = ", ".join(workflows)
    screen.columns([((name, "dim"), fact) for name, fact in facts.items()], "  ")
    screen.heading("Next, in another terminal:")
    if address != DEFAULT_ADDRESS:
        screen.line(f"  export RETOMA_ADDRESS={shlex.quote(address)}")
    if not has_worker:
        screen.line("  retoma worker app.py")
    for name, parameters in list(workflows.items())[:3]:
        values = "".join(f" '<{parameter} as JSON>'" for parameter in parameters)
        screen.line(f"  retoma start {shlex.quote(name)}{values} --wait")
    screen.line("  retoma runs")
    screen.line()
    screen.line("Ctrl-C stops it. Runs are kept, and go on at the next start.")
