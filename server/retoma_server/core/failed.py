"""Reads an execution that did not complete, and finds where its failure began."""

from collections.abc import Iterator, Sequence

from retoma._shared.protocol import INPUTS, MESSAGES, STEPS
from retoma.v1 import history_pb2 as history
from retoma.v1.history_pb2 import Event, Failure, Record
from retoma_server.core import feeding
from retoma_server.core.told import Replies

_QUESTIONS = (history.KIND_HOOK, history.KIND_WAIT_EVENT)

_TIMEOUTS = ("TimeoutError", "DeadlineExceeded")


class Failed:
    """Holds an ended execution's events in the order of their feeding. A *place* indexes those."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.source = records[0].events[0].start.fork
        events = self.events = feeding.as_fed(records, with_left=True)
        # The commands whose results it took from its own source.
        self.taken = feeding.reused_in(records, events)
        self._places = {event.step: at for at, event in enumerate(events) if event.kind in STEPS}
        self.issued = {step: events[at] for step, at in self._places.items()}
        kinds = [event.kind for event in events]
        self._cancelled_at = (*kinds, history.KIND_CANCEL).index(history.KIND_CANCEL)
        ended_at = (*kinds, history.KIND_FAIL).index(history.KIND_FAIL)
        self.ending = events[ended_at] if ended_at < len(events) else Event()
        # The place from which its code saw nothing, and the steps whose outcomes it never saw.
        self.fed = min(ended_at, len(events) - len(records[-1].left))
        self.unfed = {event.step for event in records[-1].left if not event.inherited}
        self.last_fed = self._last_input_before(ended_at) if ended_at < self._cancelled_at else -1
        # An execution that ended before it had caught up still stands where its source did.
        caught_up = self.source.step - 1
        self.reach = max(caught_up, sum(at < self._cancelled_at for at in self._places.values()))
        # The steps up to this one owe nothing to the failure.
        self.failed_after = self.reach
        # Of those, the first that other tasks issued after it. Zero if they issued none.
        self.beside_from = 0
        self.causes, self.unanswered = set[int](), set(self.ending.unanswered)
        # The code went on from all before this place.
        self.tail = min(self._cancelled_at, self.fed)
        self.replies = Replies(events, self.issued, self._cancelled_at)
        self._unstarted: set[int] = set()
        self._expired_at = -1
        if ended_at < self._cancelled_at:
            self._find_beginning(caught_up, records[-1])

    def place_of(self, step: int) -> int:
        return min(self._places.get(step, len(self.events)), self._cancelled_at)

    def responses(self) -> list[Event]:
        """Return the commands that were carried out because of the failure, or as cleanup."""
        done = {step: it for step, it in self.taken.items() if not it.inherited}
        done |= {
            step: command
            for step, command in self.issued.items()
            if not (command.inherited or step in self._unstarted)
        }
        return [
            done[step]
            for step in sorted(done)
            if (step > self.failed_after or self._places.get(step, 0) > self._cancelled_at)
            and done[step].kind != history.KIND_TIMER
        ]

    def unawaitable(self) -> dict[int, Failure]:
        """Return the refusals that a fork was given for its source's running, detached children."""
        started = {it.step for it in self.events if it.kind == history.KIND_CHILD_STARTED}
        return {
            it.step: it.failure
            for it in self.events
            if it.inherited and it.step in started and not it.run_id
            if it.failure.reason == history.REASON_REFUSED
        }

    def first_cut(self) -> int:
        """Return the first step that failed, or that was given up as the failure began."""
        ending = self.events[self.tail : self.place_of(self.failed_after + 1)]
        withdrawn = {event.step for event in ending if self._cuts_work(event)}
        return min(self.causes | withdrawn, default=self.failed_after + 1)

    def is_timeout(self, at: int) -> bool:
        """Return whether the timer that fired at this place cut other work, or ended the run."""
        if at > self._cancelled_at or at == self._expired_at:
            return True
        for later in self.events[at + 1 :]:
            if later.kind != history.KIND_WITHDRAW:
                break
            if self._cuts_work(later):
                return True
        return self.issued[self.events[at].step].name == "deadline"

    def command_to_reuse(self, step: int) -> Event:
        if step in self.taken:
            return self.taken[step]  # its result belongs to the input that it first had
        command = self.issued[step]
        kept = feeding.as_reused(command)
        if command.kind == history.KIND_WAIT_EVENT:
            kept.options.CopyFrom(command.options)
        return kept

    def _find_beginning(self, caught_up: int, last: Record) -> None:
        failures = list(_chain(last.events[-1].failure))
        count, self.causes = self.ending.steps_before, set(self.ending.causes)
        if not self.ending.HasField("steps_before"):
            count, self.causes = self._find_by_message({it.message for it in failures} - {""})
        if self.causes and self.causes <= self.unanswered:
            self.beside_from = count + 1 if count < self.reach else 0
        elif self.causes or self._has_repeated(count + 1):
            self.failed_after = min(count, self.reach)
        else:
            self.failed_after = max(caught_up, min(count, self.reach))
        # The steps of a turn that ends the run never start.
        self._unstarted = {event.step for event in last.events if event.kind in STEPS}
        cut = min(self.place_of(self.failed_after + 1), self.fed)
        answers = (at for at, event in enumerate(self.events[:cut]) if self._is_answer(event))
        self.tail = max([self._places.get(self.failed_after, 0), *answers])
        if not self.causes and any(failure.type in _TIMEOUTS for failure in failures):
            self._expired_at = self._last_input_before(cut)

    def _has_repeated(self, step: int) -> bool:
        """Return whether the code issued this step just as its source had."""
        taken, issued = self.taken.get(step), self.issued.get(step)
        return taken is not None and issued is not None and taken.digest == issued.digest

    def _find_by_message(self, messages: set[str]) -> tuple[int, set[int]]:
        """Find the step that failed the run, and the count of steps then. 0.1.0 does not say."""
        count, found = 0, (self.reach, set[int]())
        for event in self.events:
            count += event.kind in STEPS
            if event.kind == history.KIND_RESULT and event.failure.message in messages:
                found = count, {event.step}
        return found

    def _last_input_before(self, place: int) -> int:
        return next((at for at in range(place)[::-1] if self.events[at].kind in INPUTS), -1)

    def _is_answer(self, event: Event) -> bool:
        asked = event.step in self.issued and self.issued[event.step].kind in _QUESTIONS
        is_told = event.kind in MESSAGES or event.kind == history.KIND_REPLY
        return is_told or (asked and event.HasField("payload"))

    def _cuts_work(self, event: Event) -> bool:
        is_withdrawal = event.kind == history.KIND_WITHDRAW
        return is_withdrawal and self.issued[event.step].kind != history.KIND_TIMER


def _chain(failure: Failure) -> Iterator[Failure]:
    yield failure
    for other in (*failure.exceptions, *[failure.cause] * failure.HasField("cause")):
        yield from _chain(other)
