"""Where code is running: in a workflow, in an activity, or in neither."""

from asyncio import _get_running_loop
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import TYPE_CHECKING, Any, TypeVar

from retoma._payloads.codec import encode_loose
from retoma._payloads.failures import untyped
from retoma._replay.loop.event_loop import WorkflowLoop
from retoma._replay.loop.sharing import current_activity as current_activity
from retoma._replay.scopes import current_scope
from retoma._shared.errors import RetomaError
from retoma.v1.history_pb2 import Payload

if TYPE_CHECKING:
    from retoma._replay.instance import Instance
    from retoma._worker.chunks import Outlet

R = TypeVar("R")

# The context variables that a step does not inherit, since they are about the workflow's own loop.
WORKFLOW_ONLY: set[ContextVar[Any]] = {current_scope}


class ActivityInfo:
    """About the attempt that is running."""

    __slots__ = (
        "_on_heartbeat",
        "_outlet",
        "_progress",
        "attempt",
        "cancelled",
        "idempotency_key",
        "name",
        "run_id",
    )

    def __init__(
        self,
        name: str,
        idempotency_key: str,
        attempt: int = 1,
        run_id: str = "",
        progress: Payload | None = None,
        on_heartbeat: Callable[[bytes | None], None] | None = None,
        outlet: "Callable[[], Outlet] | None" = None,
    ) -> None:
        self.name = name
        # The same on every attempt.
        self.idempotency_key = idempotency_key
        self.attempt = attempt
        self.run_id = run_id
        # The attempt no longer counts. A thread cannot be interrupted, so it should check this.
        self.cancelled = False
        self._progress = progress
        self._on_heartbeat = on_heartbeat
        self._outlet = outlet

    @property
    def progress(self) -> Any:
        """What the previous attempt last passed to `heartbeat`, as plain JSON values."""
        return None if self._progress is None else untyped(self._progress)


def activity_info() -> ActivityInfo:
    """The attempt that is running."""
    if (info := current_activity.get()) is None:
        raise RetomaError("activity_info() and heartbeat() work only inside an activity")
    return info


def heartbeat(progress: Any = None) -> None:
    """Show that the attempt is alive. The next attempt can read `progress`."""
    report = activity_info()._on_heartbeat
    encoded = None if progress is None else encode_loose(progress, "the heartbeat's progress")
    if report is not None:
        report(encoded)


def running_instance() -> "Instance | None":
    loop = _get_running_loop()
    if type(loop) is not WorkflowLoop:
        return None
    if loop.sealed:
        raise GeneratorExit  # the run is being evicted, and its `finally` may issue nothing
    return loop.host  # type: ignore[return-value]


def in_this_context(fn: Callable[..., R]) -> Callable[..., R]:
    """Have a function that the workflow hands over see the context variables as they are now."""
    context = copy_context()
    return lambda *args: context.copy().run(fn, *args)


def require_instance(what: str) -> "Instance":
    if (instance := running_instance()) is None:
        raise RetomaError(f"{what} works only inside a workflow, not in an activity or a client")
    return instance
