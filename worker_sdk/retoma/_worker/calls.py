"""Calls the function of an activity or an inline step, from its input to its encoded result."""

import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from retoma._authoring.activities import Activity, is_async
from retoma._payloads.codec import Codec
from retoma._payloads.signature import Call, Parameter
from retoma._payloads.wire import body_of
from retoma._replay import drift
from retoma._replay.context import WORKFLOW_ONLY
from retoma._replay.filling import dump, is_repeatable, may_fill
from retoma._replay.loop.event_loop import WorkflowFault
from retoma._replay.reading import unreadable
from retoma._replay.refusals import at_definition
from retoma._shared.clock import Clock
from retoma._shared.errors import InvalidPayload
from retoma._shared.protocol import STUB
from retoma._worker.outcomes import Late, Unfit
from retoma._worker.registry import Registry
from retoma._worker.runs import Runs
from retoma._worker.threads import in_thread
from retoma.v1.history_pb2 import Arguments
from retoma.v1.worker_service_pb2 import Task

# Returns once the worker is sure of its lease, which may have ended while a call was prepared.
Leased = Callable[[], Awaitable[None]]


class Calls:
    """Finds the function that a task names, and calls it."""

    def __init__(self, registry: Registry, runs: Runs, clock: Clock) -> None:
        self._clock = clock
        self._registry = registry
        self._runs = runs

    def run(self, task: Task, call: Call | None, leased: Leased) -> Awaitable[bytes]:
        """Run a task. Raises `WorkflowFault` if this code cannot, which blocks the task's run."""
        if task.HasField("inline"):
            return self._inline(task, leased)
        return self._activity(task, call, leased)

    async def _activity(self, task: Task, call: Call | None, leased: Leased) -> bytes:
        activity = self._registry.activities[task.name]
        if call is None:
            call = call_of(Arguments.FromString(task.arguments))
        args, kwargs = read_arguments(activity, task.step, call, self._registry)
        await leased()
        self._require_in_time(task)
        if activity._is_async:
            value = await activity.fn(*args, **kwargs)
        else:
            value = await _call_plain(partial(activity.fn, *args, **kwargs))
        return _encode(activity._signature.result, value, activity._result, activity.fn)

    async def _inline(self, task: Task, leased: Leased) -> bytes:
        async with self._runs.with_closure(task.inline, task.step) as instance:
            if task.step not in instance.closures:
                raise WorkflowFault(f"The code no longer waits for inline step {task.step}.")
            fn, codec, context = instance.closures[task.step]
            # The attempt has a context of its own, so nothing that it sets reaches the workflow.
            for variable, seen in context.items():
                if variable not in WORKFLOW_ONLY:
                    variable.set(seen)
            await leased()
            self._require_in_time(task)
            value = await (fn() if is_async(fn) else _call_plain(fn))
        return _encode(codec, value, f"the result of step {task.name!r}", fn)

    def _require_in_time(self, task: Task) -> None:
        if 0 < task.start_by < self._clock.now():
            raise Late


def call_of(arguments: Arguments) -> Call:
    call = Call(map(body_of, arguments.values[:]))
    call.defaults = [body_of(payload) for payload in arguments.defaults[:]]
    call.origin, call.owner = arguments.origin, arguments.owner
    return call


def read_arguments(
    activity: Activity[..., Any], step: int, call: Call, registry: Registry
) -> tuple[list[Any], dict[str, Any]]:
    """Decode a call. Raises `WorkflowFault` if it is not for this function as it is now."""
    if (origin := call.origin) and (why := activity._origin.refusal(origin, registry.workflows)):
        raise WorkflowFault(f"Step {step} cannot run. {why}")
    _require_owner(activity, step, call.owner)
    read = partial(_read, from_stub=True) if origin == STUB else _read
    try:
        return activity._signature.decode_args(
            call, call.defaults, from_stub=origin == STUB, read=read
        )
    except InvalidPayload as error:
        # A workflow's typed call made it, so it was good input for the code that it was meant for.
        raise unreadable(f"The input of step {step} is recorded", error) from None


def _read(parameter: Parameter, data: bytes, *, from_stub: bool = False) -> Any:
    """Decode an argument, which must be the same on every attempt and have lost no field."""
    codec, value = parameter.codec, parameter.decode(data)
    if not may_fill(codec) or (whole := dump(codec, value)) is None or whole == data:
        return value
    if not from_stub:
        drift.require_same(codec, value, data, parameter.what, only_renames=True)
    if not is_repeatable(codec, parameter.decode, data, whole):
        raise InvalidPayload(
            f"{parameter.what} lacks a field whose default would be another on each attempt"
        )
    return value


def _require_owner(activity: Activity[..., Any], step: int, owner: str) -> None:
    kind = type(activity._receiver)
    if owner and activity._receiver is not None and owner not in (c.__name__ for c in kind.__mro__):
        raise WorkflowFault(
            f"Step {step} cannot run. The call is for {owner}.{activity.name}, but this worker's "
            f"object is of class {kind.__name__}. Give each class a queue of its own, or call the "
            "method on a class that both derive from."
        )


async def _call_plain(call: Callable[[], Any]) -> Any:
    """Call a plain function on a thread. A lambda or a decorator may return something to await."""
    value = await in_thread(call)
    return await value if inspect.isawaitable(value) else value


def _encode(codec: Codec, value: Any, what: str, fn: Any) -> bytes:
    try:
        return codec.encode(value, what)
    except InvalidPayload as error:
        raise Unfit(at_definition(error, fn)) from None
