"""Gives workflow code replayable clocks, random values, sleeps, deadlines and logging."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass
from datetime import UTC, datetime
from random import Random
from types import TracebackType
from typing import Any, NoReturn
from uuid import UUID

import structlog

from retoma._authoring.signals import LONGEST_PROMPT
from retoma._payloads.failures import clip
from retoma._replay.attempt import current_activity
from retoma._replay.context import in_this_context, require_instance, running_instance
from retoma._replay.scopes import Scope, tightest_scope
from retoma._replay.state import Condition
from retoma._replay.steps import wait_for
from retoma._shared.durations import Duration, describe, optional_seconds, seconds
from retoma._shared.errors import DeadlineExceeded, InvalidArgument
from retoma._shared.names import check_name, checked_labels
from retoma._shared.time_left import limited_to, time_left
from retoma.v1.history_pb2 import KIND_CONTINUE


async def sleep(duration: Duration) -> None:
    """Wait durably. The run needs no worker meanwhile."""
    await asyncio.sleep(seconds(duration, "sleep's duration"))


async def condition(
    predicate: Callable[[], object], timeout: Duration | None = None, *, prompt: str = ""
) -> bool:
    """Wait until `predicate()` holds, and return True.

    Returns False if `timeout` passes first. `prompt` is shown to approvers.
    """
    instance = require_instance("condition()")
    limit = optional_seconds(timeout, "timeout")
    if not callable(predicate):
        raise InvalidArgument("condition() needs a function: write `condition(lambda: ...)`")
    if predicate():
        return True
    if instance.semantics >= 2:
        predicate = in_this_context(predicate)
    future = instance.loop.create_future()
    until = 0.0 if limit is None else instance.turn_at + limit
    entry = Condition(predicate, future, clip(prompt, LONGEST_PROMPT), until)
    lists = [instance.conditions, *[instance.prompted] * bool(prompt)]
    for each in lists:
        each.append(entry)
    instance.mailbox.begin_condition(future)
    try:
        return bool(await wait_for(instance, future, limit))
    finally:
        instance.mailbox.end_condition(future)
        for each in lists:
            each.remove(entry)


def now() -> datetime:
    """Return the time of the current turn, in UTC.

    It is the same on replay, and never decreases.
    """
    return datetime.fromtimestamp(require_instance("now()").now, UTC)


def random() -> Random:
    """Return the run's own random generator, which repeats on replay. Do not use it for secrets."""
    return require_instance("random()").random()


def uuid4() -> UUID:
    """Return a random UUID that is the same on replay."""
    return UUID(int=require_instance("uuid4()").random().getrandbits(128), version=4)


@dataclass(frozen=True)
class RunInfo:
    """Describes the run whose workflow code is executing."""

    id: str
    workflow: str
    queue: str
    namespace: str
    started_at: datetime
    parent_id: str | None
    # How many times the run has continued as new, and how many steps it has issued since.
    generation: int
    steps: int

    @property
    def run_id(self) -> str:
        """Return `id`, under the name that `activity_info()` uses for it."""
        return self.id


def run_info() -> RunInfo:
    """Describe the current run. It works only inside a workflow."""
    instance = require_instance("run_info()")
    start = instance.start
    return RunInfo(
        id=start.id,
        workflow=start.workflow,
        queue=start.queue,
        namespace=start.namespace,
        started_at=datetime.fromtimestamp(start.at, UTC),
        parent_id=start.parent_id or None,
        generation=start.generation,
        steps=instance.steps,
    )


def patched(name: str) -> bool:
    """Return whether this run should take the new code path that `name` marks.

    It is True for a run that reaches this call now, and False for one that passed this place before
    the call was added.
    """
    return require_instance("patched()").patched(check_name(name, "the patch's name"))


def set_labels(labels: Mapping[str, str | None]) -> None:
    """Set some of the current run's labels, or with None remove them. It is no step."""
    instance = require_instance("set_labels()")
    instance.check_may_act()
    # Any text will do in place of None, for the names to be checked.
    is_mapping = isinstance(labels, Mapping)
    checked_labels({k: "" if v is None else v for k, v in labels.items()} if is_mapping else labels)  # type: ignore[arg-type]
    if (turn := instance.turn) is None:
        return
    for name, value in labels.items():
        turn.removed_labels[:] = [each for each in turn.removed_labels if each != name]
        if value is None:
            turn.labels.pop(name, None)
            turn.removed_labels.append(name)
        else:
            turn.labels[name] = value


def continue_as_new(*args: Any, **kwargs: Any) -> NoReturn:
    """Begin a fresh history under the same id, with these arguments.

    Unread signals and waiting updates carry over.
    """
    instance = require_instance("continue_as_new()")
    instance.check_may_act()
    instance.commands.end(KIND_CONTINUE, instance.workflow._signature.encode_args(args, kwargs))
    raise asyncio.CancelledError("the run continues as new")


def remaining() -> float | None:
    """Return the seconds left of the tightest deadline around this code, or None if it has none."""
    if (instance := running_instance()) is None:
        return time_left()
    scope = tightest_scope()
    ends = [end for end in (instance.deadline, scope and scope.until) if end]
    return max(0.0, min(ends) - instance.turn_at) if ends else None


class deadline:
    """`async with deadline(5):` gives the block at most that long, and less if less is left.

    When the time is up, all that the block began is cancelled and it raises `DeadlineExceeded`.
    It works in workflows, in activities and in plain async code.
    """

    def __init__(self, duration: Duration) -> None:
        self._seconds = seconds(duration, "deadline")
        self._scope: Scope | None = None

    async def __aenter__(self) -> None:
        if (instance := running_instance()) is not None:
            self._scope = instance.open_scope(self._seconds)
            return
        self._stack = AsyncExitStack()
        self._stack.enter_context(limited_to(self._seconds))
        self._timeout = await self._stack.enter_async_context(asyncio.timeout(self._seconds))

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._scope is not None:
            self._scope.leave(error)
            return
        try:
            await self._stack.__aexit__(kind, error, traceback)
        except TimeoutError:
            if not self._timeout.expired():
                raise
            message = f"the {describe(self._seconds)} deadline() scope ran out"
            raise DeadlineExceeded(message) from None


class Log:
    """Writes structlog lines that name the run, and is silent while history is replayed."""

    def __init__(self, **context: Any) -> None:
        self._context = context

    def bind(self, **context: Any) -> "Log":
        """Return a logger that adds these fields to every line."""
        return Log(**self._context | context)

    def debug(self, event: str, *args: Any, **fields: Any) -> None:
        """Log a line at the debug level."""
        self._write("debug", event, args, fields)

    def info(self, event: str, *args: Any, **fields: Any) -> None:
        """Log a line at the info level."""
        self._write("info", event, args, fields)

    def warning(self, event: str, *args: Any, **fields: Any) -> None:
        """Log a line at the warning level."""
        self._write("warning", event, args, fields)

    def error(self, event: str, *args: Any, **fields: Any) -> None:
        """Log a line at the error level."""
        self._write("error", event, args, fields)

    def exception(self, event: str, *args: Any, **fields: Any) -> None:
        """Log a line at the error level, with the exception that is being handled."""
        self._write("exception", event, args, fields)

    def _write(self, level: str, event: str, args: tuple[Any, ...], fields: dict[str, Any]) -> None:
        where: dict[str, Any] = {}
        if (instance := running_instance()) is not None:
            if instance.replaying:
                return
            where = {"run": instance.start.id, "workflow": instance.start.workflow}
        elif (info := current_activity.get()) is not None:
            where = {"run": info.run_id, "activity": info.name, "attempt": info.attempt}
        logger = structlog.get_logger("retoma.app")
        getattr(logger, level)(event, *args, **where | self._context | fields)


log = Log()
