"""Finds what an ended execution told the callers of its updates, which a retry must keep true."""

from collections.abc import Container, Mapping, Sequence

from retoma._shared.errors import InvalidArgument
from retoma._shared.protocol import STEPS
from retoma.v1 import history_pb2 as history
from retoma.v1.history_pb2 import Event, Fork, Handled

_OWN_DOING = (history.REPLY_STATUS_COMPLETED, history.REPLY_STATUS_FAILED)
_FAILED = (history.REPLY_STATUS_FAILED, history.REPLY_STATUS_TIMED_OUT)
_FORK = "fork the run, which gives the update a reply of its own"


class Replies:
    """Holds an execution's final replies, and the steps that led to them."""

    def __init__(
        self, events: Sequence[Event], issued: Mapping[int, Event], cancelled_at: int
    ) -> None:
        self._issued = issued
        places = _reply_places(events)
        self._by_update = {update: events[at] for update, at in places.items()}
        late = [events[at] for at in places.values() if at > cancelled_at]
        # The replies of handlers that made a result or an error of the run's cancel.
        self._made_of_cancel = [reply for reply in late if reply.reply_status in _OWN_DOING]
        self._handled = _handlers_work(issued, places, cancelled_at)
        # The places of what happened to a handler's steps before its reply, and of errors it saw.
        self.led_to = set[int]()
        # The steps that may not run again, each with the reply that could then be untrue.
        self.final: dict[int, Event] = {}
        self._trace_causes(events, places, cancelled_at)

    def mark(self, update: Event) -> None:
        """Write on an update that a retry inherits how it ended, and what its handler did."""
        if (reply := self._by_update.get(update.update)) is not None:
            update.reply_status = update.reply_status or reply.reply_status
            update.handled.CopyFrom(self._handled[update.update])

    def last_answered(
        self, run_id: str, source: Fork, reused: Container[int], first_afresh: int
    ) -> Event | None:
        """Return a retry's `Fork.answered`. Raises if it would give a handler a second chance."""
        if self._made_of_cancel:
            raise _refusal(run_id, self._made_of_cancel[-1], _FORK)
        answered = [source.answered] if source.HasField("answered") else []
        for step, reply in self.final.items():
            answered.append(Event(step=step, name=reply.name, key=reply.key))
            answered[-1].options.detached = self._issued[step].options.detached
        answered.sort(key=lambda event: event.step)
        for event in reversed(answered):
            is_kept = event.step in reused or event.options.detached
            if event.step >= first_afresh:
                # Only a hook's answer is kept there, and the source's stands for earlier steps too.
                is_kept = event.step in reused and event.step != source.answered.step
            if not is_kept:
                remedy = f"give step={event.step + 1} or a later one, or {_FORK}"
                raise _refusal(run_id, event, remedy)
        return answered[-1] if answered else None

    def _trace_causes(
        self, events: Sequence[Event], places: Mapping[int, int], cancelled_at: int
    ) -> None:
        """Fill `led_to` and `final` from what happened before the run's cancel."""
        issued = self._issued
        saw = {step: reply for reply in self._by_update.values() for step in reply.causes}
        for at, event in enumerate(events[:cancelled_at]):
            replied_at = places.get(issued[event.step].update, 0) if event.step in issued else 0
            # A handler whose cleanup the run's cancel cut short may repeat the steps left open.
            if at < replied_at and (replied_at < cancelled_at or event.kind not in STEPS):
                self.led_to.add(at)
                if self._is_final(event):
                    self.final[event.step] = events[replied_at]
            elif event.step in saw and event.HasField("failure"):
                self.led_to.add(at)
                self.final[event.step] = saw[event.step]

    def _is_final(self, event: Event) -> bool:
        """Return whether a step failed, timed out or was given up, or its handler did."""
        command = self._issued[event.step]
        if command.kind == history.KIND_TIMER:
            return event.kind == history.KIND_TIMER_FIRED and bool(command.name)
        if event.kind in STEPS and self._by_update[command.update].reply_status in _FAILED:
            return True
        return event.kind == history.KIND_WITHDRAW or event.HasField("failure")


def _reply_places(events: Sequence[Event]) -> dict[int, int]:
    """Return the place of each update's reply, unless that only says that the run has ended."""
    return {
        event.update: at
        for at, event in enumerate(events)
        if event.kind == history.KIND_REPLY and event.reply_status != history.REPLY_STATUS_RUN_ENDED
    }


def _handlers_work(
    issued: Mapping[int, Event], places: Mapping[int, int], cancelled_at: int
) -> dict[int, Handled]:
    """Count the steps of each answered update's handler, and say whether a cancel cut it off."""
    handled = {update: Handled(cut_off=at > cancelled_at) for update, at in places.items()}
    for command in issued.values():
        if command.update in places and command.kind != history.KIND_TIMER:
            handled[command.update].steps[command.name] += 1
    return handled


def _refusal(run_id: str, update: Event, remedy: str) -> InvalidArgument:
    return InvalidArgument(
        f"run {run_id!r} has answered update {update.name!r} with the key {update.key!r}, and this "
        f"retry could make its handler do otherwise than its caller was told: {remedy}"
    )
