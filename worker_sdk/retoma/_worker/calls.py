"""Calling the function of an activity or an inline step, from its input to its encoded result."""

import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from retoma._activities import is_async
from retoma._errors import InvalidPayload
from retoma._payloads import Codec
from retoma._replay.loop import WorkflowFault
from retoma._wire import unpack
from retoma._worker.outcomes import Unfit
from retoma._worker.registry import Registry
from retoma._worker.runs import Runs
from retoma._worker.threads import in_thread
from retoma.v1.worker_service_pb2 import Task


class Calls:
    """Finds the function that a task names, and calls it."""

    def __init__(self, registry: Registry, runs: Runs) -> None:
        self._activities = registry.activities
        self._runs = runs

    def run(self, task: Task) -> Awaitable[bytes]:
        """Run a task. Raises `WorkflowFault` if this code cannot, which blocks the task's run."""
        return self._inline(task) if task.HasField("inline") else self._activity(task)

    async def _activity(self, task: Task) -> bytes:
        activity = self._activities[task.name]
        try:
            args, kwargs = activity._signature.decode_args(unpack(task.arguments)[0])
        except InvalidPayload as error:
            raise Unfit(error) from None
        if activity._is_async:
            value = await activity.fn(*args, **kwargs)
        else:
            value = await _call_plain(partial(activity.fn, *args, **kwargs))
        return _encode(activity._signature.result, value, activity._result)

    async def _inline(self, task: Task) -> bytes:
        async with self._runs.with_closure(task.inline, task.step) as instance:
            if task.step not in instance.closures:
                raise WorkflowFault(f"The code no longer waits for inline step {task.step}.")
            fn, codec = instance.closures[task.step]
            value = await (fn() if is_async(fn) else _call_plain(fn))
        return _encode(codec, value, f"the result of step {task.name!r}")


async def _call_plain(call: Callable[[], Any]) -> Any:
    """On a thread. A lambda, or a decorator, may still hand back something to await."""
    value = await in_thread(call)
    return await value if inspect.isawaitable(value) else value


def _encode(codec: Codec, value: Any, what: str) -> bytes:
    try:
        return codec.encode(value, what)
    except InvalidPayload as error:
        raise Unfit(error) from None
