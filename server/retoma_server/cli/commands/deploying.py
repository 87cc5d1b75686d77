"""Implements `retoma builds`, `replay` and `export`, which help before and after a deploy."""

import json as jsonlib
import os
from collections.abc import AsyncIterator, Coroutine
from dataclasses import asdict, dataclass, field
from pathlib import Path
from time import time
from typing import Annotated, Any

from cyclopts import Parameter

from retoma._client.connection import Connection
from retoma._shared.errors import InvalidArgument, RunNotFound
from retoma._shared.names import check_name
from retoma._worker import histories
from retoma._worker.histories import History
from retoma._worker.registry import Registry
from retoma.v1.history_pb2 import KIND_CREATED, STATUS_BLOCKED, STATUS_RUNNING, Empty, Record, Start
from retoma.v1.run_service_pb2 import ListRequest, ListSchedulesRequest, RunSummary, ScheduleRequest
from retoma_server.cli.apps import load_apps
from retoma_server.cli.connecting import LOCAL, Connect
from retoma_server.cli.options import Json
from retoma_server.cli.output.logs import USUAL_LOGS, Logs
from retoma_server.cli.output.terminal import note, one_line, say


async def builds(*, json: Json = False, connect: Connect = LOCAL) -> None:
    """Show which builds still have open pinned runs, and how many workers each has."""
    found = (await connect.call("Builds", Empty())).builds
    if json:
        fields = ("name", "open_runs", "oldest_run", "workers")
        say(jsonlib.dumps([{name: getattr(build, name) for name in fields} for build in found]))
        return
    if not found:
        note("No open run is pinned, and no worker names a build.")
        return
    width = max(len("BUILD"), *(len(one_line(build.name)) for build in found))
    say(f"{'BUILD':{width}}  OPEN RUNS  WORKERS")
    for build in found:
        remark = f"oldest run: {build.oldest_run}" if build.open_runs else "no run is pinned to it"
        if not build.workers:
            remark += f"; start a worker with --build {build.name}"
        counts = f"{build.open_runs:>9,}  {build.workers:>7,}"
        say(f"{one_line(build.name):{width}}  {counts}  {one_line(remark)}")


async def export(id: str, /, *, output: Path | None = None, connect: Connect = LOCAL) -> None:
    """Write a run's history as JSON, for `retoma replay`. It holds the run's payloads.

    Parameters
    ----------
    id
        The run's id.
    output
        The file to write, instead of standard output. Its folder is made if need be.
    """
    async with connect.client() as client:
        history = await histories.fetch(client._connection, check_name(id, "the run's id"))
    if output is None:
        print(histories.dumps(history), end="")
    else:
        _write(output, histories.dumps(history))


def _write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="ascii")
    except OSError as error:
        raise InvalidArgument(f"{path} cannot be written ({error.strerror})") from None


@dataclass
class _Verdict:
    """Collects what `retoma replay` finds out about the histories that it checks."""

    fitting: int = 0
    mismatches: list[dict[str, str]] = field(default_factory=list)
    # Changes that reach a run, and do it no harm.
    notes: list[dict[str, str]] = field(default_factory=list)
    # How many were passed over, by the reason.
    skipped: dict[str, int] = field(default_factory=dict)


def replay(
    *sources: Annotated[str, Parameter(name="APP")],
    history: list[Path] | None = None,
    build: str | None = None,
    partial: Annotated[bool, Parameter(negative=(), show_default=False)] = False,
    json: Json = False,
    connect: Connect = LOCAL,
    logs: Logs = USUAL_LOGS,
) -> Coroutine[Any, Any, int]:
    """Check that an app fits the server's open runs, or exported histories. No activity runs.

    The exit status is 1 if the app would block any of them or a schedule's runs, or lacks the
    workflow of one.

    Parameters
    ----------
    sources
        Python files or module names. A name that ends in .json is an exported history.
    history
        An exported history, or a folder of them. The server is then not asked.
    build
        The build that the app will run as. Runs pinned to another are passed over.
    partial
        Other apps serve this namespace too: pass over the runs of workflows that this one lacks.
    """
    apps = [name for name in sources if not name.lower().endswith(".json")]
    if not apps:
        raise InvalidArgument("name the file or module to check, as in `retoma replay app.py`")
    files = _files([*(Path(name) for name in sources if name not in apps), *(history or ())])
    logs.configure()
    registry = Registry(load_apps(apps))
    workflows = registry.workflows
    verdict = _Verdict()

    def judge(one: History, source: str) -> None:
        name = one.start.workflow
        if name not in workflows:
            lack(name, source)
            return
        found, about = (
            histories.check(one, workflows[name], registry),
            {"source": source, "workflow": name},
        )
        verdict.notes += [about | {"message": text} for text in found.notes]
        if found.problem is None:
            verdict.fitting += 1
        else:
            verdict.mismatches.append(about | {"message": found.problem})

    def lack(name: str, source: str) -> None:
        if partial:
            skip(f"the app has no workflow {name}")
            return
        problem = (
            f"The app has no workflow {name!r}, so this run would wait for good. If it was "
            "renamed, keep its old name with name=. If another app has it, pass --partial."
        )
        verdict.mismatches.append({"source": source, "workflow": name, "message": problem})

    def skip(reason: str) -> None:
        verdict.skipped[reason] = verdict.skipped.get(reason, 0) + 1

    async def judge_open_runs(connection: Connection) -> None:
        async for run in _open_runs(connection):
            if run.build and run.build != build:
                skip(f"pinned to build {run.build}")
            elif run.workflow not in workflows:
                lack(run.workflow, run.id)
            else:
                try:
                    judge(await histories.fetch(connection, run.id), run.id)
                except RunNotFound:
                    skip("deleted meanwhile")

    async def judge_schedules(connection: Connection) -> None:
        async for schedule in _schedules(connection):
            if (workflow := workflows.get(schedule.workflow)) is not None:
                found = histories.check(_next_run_of(schedule), workflow, registry)
                if found.problem is not None:
                    about = {"source": f"schedule {schedule.id}", "workflow": workflow.name}
                    verdict.mismatches.append(about | {"message": found.problem})

    async def check() -> int:
        for path in files:
            judge(histories.read(path), os.fspath(path))
        if not files:
            async with connect.client() as client:
                await judge_open_runs(client._connection)
                await judge_schedules(client._connection)
        say(jsonlib.dumps(asdict(verdict)) if json else _text(verdict))
        return 1 if verdict.mismatches else 0

    return check()


def _files(paths: list[Path]) -> list[Path]:
    files = []
    for path in paths:
        if not path.is_dir():
            files.append(path)
        elif inside := sorted(path.rglob("*.json")):
            files += inside
        else:
            raise InvalidArgument(f"{path} has no .json file: write one with `retoma export ID`")
    return files


async def _open_runs(connection: Connection) -> AsyncIterator[RunSummary]:
    request = ListRequest(statuses=[STATUS_RUNNING, STATUS_BLOCKED], page_size=1000)
    while True:
        page = await connection.call("List", request)
        for run in page.runs:
            yield run
        if not page.next_page_token:
            return
        request.page_token = page.next_page_token


async def _schedules(connection: Connection) -> AsyncIterator[ScheduleRequest]:
    request = ListSchedulesRequest()
    while True:
        page = await connection.call("ListSchedules", request)
        for described in page.schedules:
            yield described.schedule
        if not page.next_page_token:
            return
        request.page_token = page.next_page_token


def _next_run_of(schedule: ScheduleRequest) -> History:
    """Make up the history with which a schedule's next run will begin."""
    start = Start(
        id=schedule.id, workflow=schedule.workflow, args=schedule.args, origin=schedule.origin
    )
    record = Record(at=time())
    record.events.add(kind=KIND_CREATED, start=start)
    return History(b"", [record])


def _text(verdict: _Verdict) -> str:
    lines = [
        f"{one_line(each['source'])} ({one_line(each['workflow'])}): {each['message']}"
        for each in (*verdict.mismatches, *verdict.notes)
    ]
    lines += [f"Passed over {n:,}: {one_line(why)}." for why, n in verdict.skipped.items()]
    total = verdict.fitting + len(verdict.mismatches)
    return "\n".join([*lines, f"The code fits {verdict.fitting:,} of {total:,} histories."])
