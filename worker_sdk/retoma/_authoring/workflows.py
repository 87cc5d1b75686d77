"""Defines `@workflow`, and the handles by which one run acts on another."""

import asyncio
import copy
import functools
import inspect
from collections.abc import Callable, Coroutine, Generator, Iterable, Mapping
from typing import Any, Generic, ParamSpec, TypeVar, cast, overload

from retoma._authoring.budgets import Budget, budget_message
from retoma._authoring.signals import Signal, encode_signal
from retoma._authoring.triggers import Trigger, Triggers
from retoma._authoring.updates import Update
from retoma._payloads.codec import codec_for
from retoma._payloads.failures import clip
from retoma._payloads.signature import Signature
from retoma._replay.context import require_instance, running_instance
from retoma._replay.instance import Instance
from retoma._replay.origins import Origin
from retoma._replay.refusals import at_call
from retoma._replay.steps import run_step, value_of
from retoma._shared.durations import Duration, seconds
from retoma._shared.enums import OnError, check_choice
from retoma._shared.errors import ChildError, InvalidArgument, InvalidPayload, RetomaError
from retoma._shared.names import check_name, checked_labels
from retoma._shared.priorities import check_priority
from retoma.v1 import history_pb2 as history
from retoma.v1.history_pb2 import Event, Options

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")


class Workflow(Generic[P, R]):
    """A workflow is an async function whose every step is recorded.

    Calling it from another workflow starts a child run.
    """

    def __init__(
        self,
        fn: Callable[P, Coroutine[Any, Any, R]],
        name: str | None,
        queue: str,
        signals: Iterable[Signal[Any]],
        cleanup: Duration,
        pinned: bool,
        on_error: OnError | None = None,
        updates: Iterable[Update[Any, Any]] = (),
        *,
        triggers: Triggers | None = None,
    ) -> None:
        if not inspect.iscoroutinefunction(fn):
            raise InvalidArgument("@workflow needs an `async def`, and takes settings by keyword")
        functools.update_wrapper(self, fn)
        self.fn = fn
        self.name = check_name(name or fn.__name__, "the workflow's name")
        self.queue = check_name(queue, "the queue")
        self._has_queue = queue != "default"
        self._origin = Origin(fn, self.name, bool(name))
        self._signals = _by_name(signals, Signal, "signals=[approve]")
        self._updates = _by_name(updates, Update, "updates=[ask]")
        self._cleanup = seconds(cleanup, "cleanup")
        self._pinned = pinned
        self._on_error = None if on_error is None else check_choice(on_error, OnError, "on_error")
        self._labels: dict[str, str] = {}
        self._triggers = triggers or Triggers((), ())
        self._signature = Signature(fn, self.name)
        self._result = f"the result of {self.name}"
        self._id: str | None = None
        self._deadline: float | None = None
        self._detached = False
        self._priority = 0
        self._budget: history.Budget | None = None

    def __repr__(self) -> str:
        return f"<workflow {self.name}>"

    def options(
        self,
        *,
        id: str | None = None,
        queue: str | None = None,
        deadline: Duration | None = None,
        detached: bool | None = None,
        priority: int | None = None,
        labels: Mapping[str, str] | None = None,
        budget: Budget | None = None,
    ) -> "Workflow[P, R]":
        """Return a copy of this workflow that starts with these settings."""
        other = copy.copy(self)
        if id is not None:
            other._id = check_name(id, "the run's id")
        if queue is not None:
            other.queue, other._has_queue = check_name(queue, "the queue"), True
        if deadline is not None:
            other._deadline = seconds(deadline, "deadline")
        if detached is not None:
            other._detached = detached
        if labels is not None:
            other._labels = self._labels | checked_labels(labels)
        if priority is not None:
            other._priority = check_priority(priority)
        if budget is not None:
            other._budget = budget_message(budget)
        return other

    async def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """Run this workflow as a child of the current one, and return its result."""
        instance, step = self._issue(args, kwargs, acknowledge=self._detached)
        result = self._signature.result
        return cast(R, await run_step(instance, step, result, self._result, ChildError))

    async def start(self, *args: P.args, **kwargs: P.kwargs) -> "Child[R]":
        """Start a child, and return as soon as it exists."""
        instance, step = self._issue(args, kwargs, acknowledge=True)
        ended = instance.expect(step)
        started = instance.starting[step] = instance.loop.create_future()
        try:
            event = await started
        except asyncio.CancelledError:
            instance.withdraw(step)
            raise
        finally:
            del instance.starting[step]
        if not event.run_id:
            value_of(instance, event, codec_for(), self._result, ChildError)
        return Child(event.run_id, self, ended)

    def _issue(self, args: Any, kwargs: Any, *, acknowledge: bool) -> tuple[Instance, int]:
        if (instance := running_instance()) is None:
            raise RetomaError(
                f"workflow {self.name} can be called only from another workflow: elsewhere, use "
                f"`client.start({self.name}, ...)` or `client.execute({self.name}, ...)`"
            )
        try:
            arguments = self._signature.encode_args(args, kwargs)
        except InvalidPayload as error:
            raise at_call(error, instance) from None
        self._origin.stamp(arguments, instance.workflow._origin)
        queue, served = self.queue, instance.served
        if served and served.queue and not self._has_queue and self.name in served.workflows:
            queue = served.queue
        options = Options(
            queue=queue,
            deadline=self._deadline,
            detached=self._detached,
            acknowledge=acknowledge,
            priority=self._priority,
            labels=self._labels,
            budget=self._budget,
        )
        step = instance.commands.issue(
            history.KIND_CHILD, self.name, arguments, options, run_id=self._id
        )
        return instance, step


class OtherRun:
    """Lets a workflow signal or cancel another run."""

    def __init__(self, id: str) -> None:
        self.id = id

    @overload
    async def signal(self, signal: Signal[bool], /) -> None: ...
    @overload
    async def signal(self, signal: Signal[T], payload: T, /) -> None: ...
    @overload
    async def signal(self, signal: str, payload: Any = True, /) -> None: ...
    async def signal(self, signal: Signal[Any] | str, payload: Any = True, /) -> None:
        """Send the run a signal, and return once it is stored.

        Raises `RunNotFound`, `RunClosed` or `LimitExceeded` if the run cannot take it, and in a
        retry `RunExists` if it may be another run than the signal was for.
        """
        try:
            name, data = encode_signal(signal, payload)
        except InvalidPayload as error:
            raise at_call(error, require_instance("a run's handle")) from None
        await self._send(history.KIND_SEND_SIGNAL, name, [data])

    async def cancel(self, reason: str = "") -> None:
        """Ask the run to stop, and let it clean up."""
        await self._send(history.KIND_SEND_CANCEL, "", None, preview=clip(reason, 2000))

    async def _send(
        self, kind: "history.Kind.ValueType", name: str, data: list[bytes] | None, **fields: Any
    ) -> None:
        instance = require_instance("a run's handle")
        step = instance.commands.issue(kind, name, data, run_id=self.id, **fields)
        try:
            await run_step(instance, step, None, "", ChildError)
        except RetomaError:
            instance.commands.sends.note_refused(step)
            raise


class Child(OtherRun, Generic[R]):
    """Refers to a child run that has started. Awaiting it is the same as awaiting `result()`."""

    def __init__(self, id: str, workflow: Workflow[..., R], ended: "asyncio.Future[Event]") -> None:
        super().__init__(id)
        self._workflow = workflow
        self._ended = ended

    async def result(self) -> R:
        """Wait for the child to end, and return its result.

        Giving up this wait leaves the child running, whereas `cancel()` stops it.
        """
        instance, workflow = require_instance("a run's handle"), self._workflow
        event = await asyncio.shield(self._ended)
        codec = workflow._signature.result
        return cast(R, value_of(instance, event, codec, workflow._result, ChildError))

    def __await__(self) -> Generator[Any, None, R]:
        return self.result().__await__()


def other_run(id: str) -> OtherRun:
    """Return a handle with which a workflow signals or cancels the run with this id."""
    return OtherRun(check_name(id, "the run's id"))


class _Decorator:
    """Holds the settings of `@workflow(...)` until it is given the function."""

    def __init__(self, *settings: Any, triggers: Triggers) -> None:
        self._settings = settings
        self._triggers = triggers

    def __call__(self, fn: Callable[P, Coroutine[Any, Any, R]]) -> Workflow[P, R]:
        return Workflow(fn, *self._settings, triggers=self._triggers)


@overload
def workflow(fn: Callable[P, Coroutine[Any, Any, R]], /) -> Workflow[P, R]: ...
@overload
def workflow(
    *,
    name: str | None = None,
    queue: str = "default",
    start_on: Iterable[Trigger] = (),
    cancel_on: Iterable[Trigger] = (),
    signals: Iterable[Signal[Any]] = (),
    updates: Iterable[Update[Any, Any]] = (),
    cleanup: Duration = 60,
    pinned: bool = False,
    on_error: OnError | None = None,
) -> _Decorator: ...
def workflow(
    fn: Any = None,
    /,
    *,
    name: str | None = None,
    queue: str = "default",
    start_on: Iterable[Trigger] = (),
    cancel_on: Iterable[Trigger] = (),
    signals: Iterable[Signal[Any]] = (),
    updates: Iterable[Update[Any, Any]] = (),
    cleanup: Duration = 60,
    pinned: bool = False,
    on_error: OnError | None = None,
) -> Any:
    """Mark an async function as a workflow.

    The server refuses any signal that `signals` does not list, unless it lists none, and likewise
    for `updates`. `cleanup` is the time that `finally` gets after a cancel. A `pinned` run stays on
    the build that began it.
    With `on_error="block"`, a bug in the code blocks the run until mended code arrives.
    `start_on` and `cancel_on` list the published events that start and cancel its runs.
    """
    triggers = Triggers(start_on, cancel_on)
    decorator = _Decorator(
        name, queue, signals, cleanup, pinned, on_error, updates, triggers=triggers
    )
    return decorator if fn is None else decorator(fn)


def _by_name(given: Iterable[Any], kind: type[T], example: str) -> dict[str, T]:
    listed: list[Any] = [given] if isinstance(given, kind | str) else list(given)
    if not all(isinstance(each, kind) for each in listed):
        setting = example.partition("=")[0]
        raise InvalidArgument(f"{setting} must list {kind.__name__} objects, as in {example}")
    return {each.name: each for each in listed}
