"""The order in which a fork's code gets its inputs.

Steps are numbered as they are issued, so the reused results must come in their first order. An
inherited input of a step that is not reused only marks a place: that step is carried out again, and
all that follows waits for its fresh outcome.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from retoma.v1.history_pb2 import KIND_CANCEL, KIND_CHILD_STARTED, Event

if TYPE_CHECKING:
    from retoma._replay.instance import Instance


class Inheritance:
    def __init__(self, instance: "Instance") -> None:
        self._instance = instance
        self._inherited: list[Event] = []
        self._fresh: list[Event] = []

    def release(self, event: Event) -> Iterator[Event]:
        """What may be fed now that `event` has come. Feed each before asking for the next."""
        if event.kind == KIND_CANCEL and self._inherited:
            self._inherited.clear()
            self._instance.reused.clear()  # cleanup takes the numbers of steps not reached
        (self._inherited if event.inherited else self._fresh).append(event)
        while (ready := self._next()) is not None:
            yield ready

    def _next(self) -> Event | None:
        instance, index = self._instance, 0
        while index < len(self._inherited):
            event = self._inherited[index]
            awaited = instance.starting if event.kind == KIND_CHILD_STARTED else instance.pending
            if event.step > instance.steps:
                index += 1  # changed code has yet to issue it
            elif not event.step or event.step in instance.reused:
                return self._inherited.pop(index)
            elif event.step not in awaited:
                del self._inherited[index]
            else:
                steps = [fresh.step for fresh in self._fresh]
                if event.step not in steps:
                    return None
                del self._inherited[index]
                return self._fresh.pop(steps.index(event.step))
        return self._fresh.pop(0) if self._fresh else None
