"""Implements `retoma worker`, which runs an app's workflows and activities."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import structlog
from cyclopts import Group, Parameter

from retoma._client.client import Client
from retoma._shared.enums import OnError
from retoma._shared.errors import InvalidArgument
from retoma._worker.worker import Worker
from retoma_server.cli.apps import load_apps
from retoma_server.cli.connecting import LOCAL, Connect
from retoma_server.cli.lifetime import exit_after, run, settle, until_signalled
from retoma_server.cli.output.logs import USUAL_LOGS, Logs

_log = structlog.get_logger("retoma.worker")

# Workers and servers are often started together. Once it has joined, a worker waits for ever.
_PATIENCE = "10s"
_THREAD_PATIENCE = 3


@Parameter(name="*", group=Group("Worker", sort_key=0))
@dataclass(frozen=True, kw_only=True)
class Work:
    """Holds the keyword arguments of `Worker`.

    Parameters
    ----------
    queue
        Serve everything on this queue. By default each function is served on its own.
    concurrency
        How many activities run at once.
    build
        Names this version of the code, for pinned workflows.
    retiring
        Serve only the runs that are pinned to this build already, so that it empties.
    cache_size
        How many waiting runs stay in memory.
    cache_bytes
        How much memory those may take together, such as 1GiB.
    on_error
        What a bug in workflow code does to its run, unless the workflow says otherwise.
    grace
        How long running activities get to finish after SIGTERM or Ctrl-C.
    verify
        Replay each run as it goes, and block it if its code is not deterministic.
    metrics
        Serve Prometheus metrics on this PORT of loopback, or HOST:PORT.
    """

    queue: str | None = None
    concurrency: int = 500
    build: str | None = None
    retiring: bool = False
    cache_size: int = 2000
    cache_bytes: str = "128MiB"
    on_error: OnError = "fail"
    grace: str = "10s"
    verify: bool = False
    metrics: str | None = None


_USUAL_WORK = Work()


def worker(
    *apps: Annotated[str, Parameter(name="APP")],
    work: Work = _USUAL_WORK,
    connect: Connect = LOCAL,
    logs: Logs = USUAL_LOGS,
) -> None:
    """Run the workflows and activities of an app, until SIGTERM or Ctrl-C.

    Parameters
    ----------
    apps
        Python files or module names.
    """
    if not apps:
        raise InvalidArgument("name the file or module to run, as in `retoma worker app.py`")
    logs.configure()
    # Before there is an event loop, since an app may call `asyncio.run` as it is imported.
    modules = load_apps(apps)

    client = connect.client(_PATIENCE)
    running = Worker(client, *modules, **vars(work))

    def on_joined() -> None:
        workflows = ", ".join(workflow.name for workflow in running._info.workflows)
        _log.info("working", address=connect.address, workflows=workflows)

    run(until_signalled(keep_working(client, running, on_joined)))


async def keep_working(client: Client, worker: Worker, on_joined: Callable[[], None]) -> None:
    """Run the worker until this is cancelled. It then drains, and the process must end."""
    async with client, worker:
        settle()
        on_joined()
        try:
            await asyncio.wait([worker._serving])
        finally:
            _log.info("stopping")
    exit_after(_THREAD_PATIENCE)
