"""Follows a run's signals to other runs through its retries, so that none is sent twice.

A *spare* signal is one that an execution sent and a retry does not reuse: its code may come to it.
"""

from collections.abc import Container, Iterable

from retoma._shared.errors import InvalidArgument
from retoma._shared.protocol import INPUTS, sent_message
from retoma.v1 import history_pb2 as history
from retoma.v1.history_pb2 import Event
from retoma.v1.storage_pb2 import RunState
from retoma_server.core import feeding, retry_spans
from retoma_server.core.failed import Failed

_TOO_OLD = "perhaps longer ago than keys are kept"


class SentSignals:
    """Holds the signals that an ended run has sent, for a retry that goes on at `first_afresh`.

    Dedupe keys from before the time `keys_from` may have expired.
    """

    def __init__(self, state: RunState, past: Failed, first_afresh: int, keys_from: float) -> None:
        self._state, self._past, self._step, self._keys_from = state, past, first_afresh, keys_from
        commands = sorted((past.taken | past.issued).items())
        self._sent = {n: it for n, it in commands if it.kind == history.KIND_SEND_SIGNAL}
        self._refused = {event.step for event in past.events if event.HasField("failure")}
        # When the run last saw each one arrive.
        self._delivered = {
            self._key(self._sent[it.step]): it.at
            for it in past.events
            if it.kind == history.KIND_RESULT and it.step in self._sent
            if not (it.HasField("failure") or feeding.is_mark(it, past.taken))
        }
        spare = {self._key(it): it for it in past.source.spare_signals}
        self._spare = {key: it for key, it in spare.items() if key not in self._delivered}
        self._delivered |= {key: it.arrived_at for key, it in self._spare.items() if not it.at}
        afresh = set(_children_from(past, first_afresh))  # they are sent everything again
        self._before_failure = {
            number: command
            for number, command in self._sent.items()
            if number <= past.failed_after and command.run_id not in afresh
        }

    def spare(self, reused: Container[int]) -> list[Event]:
        """List the retry's spare signals. Raises if it might not recognise one that it comes to."""
        for command in self._spare.values():
            if 0 < command.at < self._keys_from and command.step not in reused:
                raise InvalidArgument(
                    f"run {self._state.id!r} signalled run {command.run_id!r} at step "
                    f"{command.step} of an earlier execution, {_TOO_OLD}, and did not see it "
                    "arrive, so this retry might send that twice. To send it again, fork the run"
                )
        spare = dict(self._spare)
        for number, command in self._before_failure.items():
            if number not in reused and number not in self._refused:
                kept, key = feeding.as_reused(command), self._key(command)
                if key in self._delivered:
                    kept.arrived_at = self._delivered[key]
                else:
                    kept.at = command.at or self._past.source.started_at
                spare.setdefault(key, kept)
        return list(spare.values())

    def require_none_twice(self) -> None:
        """Refuse to go back over a signal that may have been undone, or would not be recognised."""
        state, past, step = self._state, self._past, self._step
        undone = {self._sent[it.step].run_id for it in past.responses() if it.step in self._sent}
        gaps, cut_by = self._gaps(), _cut_by(past)
        # The last step from which each runs again: so does one that was cut short by that step.
        ends = {n: max(n, cut_by.get(n, 0)) if n in gaps else n for n in self._before_failure}
        for number in sorted(ends, key=ends.__getitem__, reverse=True):
            if ends[number] < step or (number in self._refused and number not in gaps):
                continue
            command = self._sent[number]
            signalled = f"run {state.id!r} signalled run {command.run_id!r} at step {number}"
            if command.run_id in undone and number not in gaps:
                raise InvalidArgument(
                    f"{signalled}, and again after its failure, which may have undone that. A "
                    "retry does not send a signal twice: to send it again, fork the run at step "
                    f"{step}. If nothing was undone, give step={max(number + 1, past.first_cut())}"
                )
            if not state.keys_by_call:
                how = "with the keys of 0.1.0"
            elif number in past.taken and past.taken[number].actor:
                how = f"as a fork of {past.taken[number].actor!r}"
            elif (past.source.started_at or command.at) < self._keys_from:
                how = _TOO_OLD
            elif number in gaps:
                how = "did not see it arrive, and sent an equal one"
            else:
                continue
            raise InvalidArgument(
                f"{signalled}, {how}, so this retry might send that twice. To send it again, fork "
                f"the run at step {min(step, number)}. Otherwise retry it with no step, or with "
                f"one after {ends[number]}"
            )

    def _gaps(self) -> set[int]:
        """Return the steps whose occurrence the target may lack, though it has a higher one.

        A retry that sent the signal only once would give it that occurrence, and so deliver it.
        """
        not_refused = [it for number, it in self._sent.items() if number not in self._refused]
        may_have = (*not_refused, *self._spare.values())
        highest = dict(sorted((sent_message(it), it.occurrence) for it in may_have))
        return {
            number
            for number, it in self._sent.items()
            if it.occurrence < highest.get(sent_message(it), 0)
            and self._key(it) not in self._delivered
        }

    def _key(self, command: Event) -> tuple[str, str]:
        return command.run_id, retry_spans.request_id(self._state, command)


def _cut_by(past: Failed) -> dict[int, int]:
    """Map each step that was given up with no result to the step whose outcome led to that."""
    ended = {it.step for it in past.events if it.kind == history.KIND_RESULT}
    cut_by, led = {}, 0
    for event in past.events:
        if event.kind in INPUTS:
            led = event.step
        elif event.kind == history.KIND_WITHDRAW and event.step not in ended:
            cut_by[event.step] = led
    return cut_by


def _children_from(past: Failed, step: int) -> Iterable[str]:
    """Yield the ids of the children from this step on, but for detached ones."""
    for event in past.events:
        if event.kind == history.KIND_CHILD_STARTED and event.step >= step:
            command = past.issued.get(event.step)
            if command is not None and not command.options.detached:
                yield event.run_id
