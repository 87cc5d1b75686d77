"""Provides the way into the core, where overdue items fire before the operation applies."""

from typing import TypeVar

from retoma._shared.errors import RetomaError
from retoma.v1 import storage_pb2 as stored
from retoma.v1.history_pb2 import KIND_TIMER_FIRED, Event
from retoma_server.core import (
    activities,
    attachments,
    blocking,
    cancel,
    events,
    hooks,
    placement,
    updates,
)
from retoma_server.core.decision import Decision, Operation

T = TypeVar("T")


def decide(decision: Decision, operation: Operation[T]) -> T | RetomaError:
    """Apply an operation. A refusal is returned, because what fired before it must still commit."""
    run = decision.run
    while not operation.overtakes and (item := run.pop_due(decision.now)) is not None:
        _WHEN_DUE[item.kind](decision, item)
    result: T | RetomaError
    try:
        result = operation.apply(decision)
    except RetomaError as refusal:
        result = refusal
    placement.hand_out(decision)
    if decision.state.HasField("blocked"):
        blocking.review(decision)
    return result


class Tick(Operation[None]):
    """Lets what is due happen."""

    __slots__ = ()

    def apply(self, decision: Decision) -> None:
        pass


def _fire_timer(decision: Decision, item: stored.Item) -> None:
    decision.run.drop(item.step)
    decision.enqueue(Event(kind=KIND_TIMER_FIRED, step=item.step), barrier=True)


_WHEN_DUE = {
    stored.ITEM_KIND_TURN: placement.turn_due,
    stored.ITEM_KIND_ACTIVITY: activities.due,
    stored.ITEM_KIND_INLINE: activities.due,
    stored.ITEM_KIND_TIMER: _fire_timer,
    stored.ITEM_KIND_HOOK: hooks.expire,
    stored.ITEM_KIND_WAIT_EVENT: events.time_out,
    stored.ITEM_KIND_UPDATE: updates.expire,
    stored.ITEM_KIND_DEADLINE: cancel.deadline_passed,
    stored.ITEM_KIND_CLEANUP: cancel.cleanup_over,
    stored.ITEM_KIND_ABANDON: attachments.abandon,
}
