"""Telling a run's code that the run has been cancelled."""

from typing import TYPE_CHECKING

from retoma.v1.history_pb2 import Event

if TYPE_CHECKING:
    from retoma._replay.instance import Instance


def cancel(instance: "Instance", event: Event, cleanup: float) -> None:
    assert instance.main is not None
    instance.cancelled, instance.deadline = True, instance.turn_at + cleanup
    for scope in instance.scopes[:]:
        scope.disarm()
    # The server has stopped every step. The code hears of it once, from the top down, and
    # what that did not reach is cancelled after it.
    stopped, instance.pending = instance.pending, {}
    instance.main.cancel(event.failure.message)
    instance.settle()
    for step, future in stopped.items():
        future.cancel()
        if step in instance.starting:
            instance.starting[step].cancel()
