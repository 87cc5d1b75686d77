"""Finds what an ended execution told the callers of its updates, which a retry must keep true."""

from collections.abc import Container, Mapping, Sequence

from retoma._shared.errors import InvalidArgument
from retoma._shared.protocol import FAILED_REPLIES, STEPS
from retoma.v1 import history_pb2 as history
from retoma.v1.history_pb2 import Event, Fork

_OWN_DOING = (history.REPLY_STATUS_COMPLETED, history.REPLY_STATUS_FAILED)
_FORK = "fork the run, which gives the update a reply of its own"


class Replies:
    """Holds an execution's final replies, and the steps that led to them."""

    def __init__(
        self, events: Sequence[Event], issued: Mapping[int, Event], cancelled_at: int
    ) -> None:
        self._issued = issued
        places = {
            event.update: at
            for at, event in enumerate(events)
            if event.kind == history.KIND_REPLY
            and event.reply_status != history.REPLY_STATUS_RUN_ENDED
        }
        self.by_update = {update: events[at] for update, at in places.items()}
        # The replies of handlers that made a result or an error of the run's cancel.
        self._to_cancel = [
            events[at]
            for at in places.values()
            if at > cancelled_at and events[at].reply_status in _OWN_DOING
        ]
        # The places of what happened to a handler's steps before its reply.
        self.led_to = {
            at
            for at, event in enumerate(events)
            if event.step in issued and at < places.get(issued[event.step].update, 0) < cancelled_at
        }
        # The steps that may not run again, since their handlers could then do otherwise.
        self.settled = {events[at].step for at in self.led_to if self._settles(events[at])}

    def require_kept(
        self, run_id: str, source: Fork, reused: Container[int], first_afresh: int
    ) -> Event | None:
        """Refuse a retry that gives a handler a second chance, and return its `Fork.answered`."""
        if self._to_cancel:
            raise _refusal(run_id, self._to_cancel[-1], _FORK)
        answered = [source.answered] if source.HasField("answered") else []
        for step in self.settled:
            reply = self.by_update[self._issued[step].update]
            answered.append(Event(step=step, name=reply.name, key=reply.key))
            answered[-1].options.detached = self._issued[step].options.detached
        answered.sort(key=lambda event: event.step)
        for event in reversed(answered):
            goes_on = event.options.detached and event.step < first_afresh
            if event.step not in reused and not goes_on:
                remedy = f"give step={event.step + 1} or a later one, or {_FORK}"
                raise _refusal(run_id, event, remedy)
        return answered[-1] if answered else None

    def _settles(self, event: Event) -> bool:
        """Return whether a step failed, timed out or was given up, or is a failed handler's."""
        command = self._issued[event.step]
        if command.kind == history.KIND_TIMER:
            return event.kind == history.KIND_TIMER_FIRED and bool(command.name)
        if event.kind in STEPS and self.by_update[command.update].reply_status in FAILED_REPLIES:
            return True
        return event.kind == history.KIND_WITHDRAW or event.HasField("failure")


def _refusal(run_id: str, update: Event, remedy: str) -> InvalidArgument:
    return InvalidArgument(
        f"run {run_id!r} has answered update {update.name!r} with the key {update.key!r}, and this "
        f"retry could make its handler do otherwise than its caller was told: {remedy}"
    )
