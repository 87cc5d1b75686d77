"""Refuses a retry that might send a signal to another run twice, or leave it undone."""

from collections.abc import Container, Iterable
from typing import NamedTuple

from retoma._shared.errors import InvalidArgument
from retoma._shared.protocol import sent_value
from retoma.v1 import history_pb2 as history
from retoma.v1.history_pb2 import Event
from retoma.v1.storage_pb2 import RunState
from retoma_server.core import feeding
from retoma_server.core.failed import Failed

_TOO_OLD = "perhaps longer ago than keys are kept"


class _Identity(NamedTuple):
    """Holds what a signal's target knows it by."""

    message: tuple[str, str, bytes]
    occurrence: int

    @classmethod
    def of(cls, command: Event) -> "_Identity":
        return cls((command.run_id, command.name, sent_value(command)), command.occurrence)


class SentSignals:
    """Holds the signals that an ended run has sent, for a retry that goes on at `first_afresh`."""

    def __init__(self, past: Failed, first_afresh: int) -> None:
        self._past, self._step = past, first_afresh
        commands = sorted((past.taken | past.issued).items())
        self._sent = {n: it for n, it in commands if it.kind == history.KIND_SEND_SIGNAL}
        self._refused = {event.step for event in past.events if event.HasField("failure")}
        self._not_refused = [it for n, it in self._sent.items() if n not in self._refused]
        reached = set(map(_Identity.of, self._not_refused))
        self._spare = [it for it in past.source.spare_signals if _Identity.of(it) not in reached]
        afresh = set(_children_from(past, first_afresh))  # they are sent everything again
        self._before_failure = {
            number: command
            for number, command in self._sent.items()
            if number <= past.failed_after and command.run_id not in afresh
        }

    def spare(self, reused: Container[int]) -> list[Event]:
        """List those that may have been delivered, and that the retry has yet to come to."""
        dropped = []
        for number, command in self._before_failure.items():
            if number not in reused and number not in self._refused:
                dropped.append(kept := feeding.as_reused(command))
                kept.at = self._sent_from(command)
        return self._spare + dropped

    def require_spare_ones_known(self, run_id: str, keys_from: float) -> None:
        """Refuse to go on towards a signal whose key, from before `keys_from`, may have expired."""
        for command in self._spare:
            if command.at < keys_from:
                raise InvalidArgument(
                    f"run {run_id!r} signalled run {command.run_id!r} before an earlier retry went "
                    f"back over that, {_TOO_OLD}, so this retry might send it twice. To go on all "
                    "the same, fork the run"
                )

    def require_none_twice(self, state: RunState, keys_from: float) -> None:
        """Refuse to go back over a signal that may have been undone, or would not be recognised."""
        past, step = self._past, self._step
        undone = {self._sent[it.step].run_id for it in past.responses() if it.step in self._sent}
        gaps = self._gaps()
        for number, command in reversed(self._before_failure.items()):
            if number < step or (number in self._refused and number not in gaps):
                continue
            signalled = f"run {state.id!r} signalled run {command.run_id!r} at step {number}"
            if command.run_id in undone:
                raise InvalidArgument(
                    f"{signalled}, and again after its failure, which may have undone that. A "
                    "retry does not send a signal twice: to send it again, fork the run at step "
                    f"{step}. If nothing was undone, give step={max(number + 1, past.first_cut())}"
                )
            if not state.keys_by_call:
                how = "with the keys of 0.1.0"
            elif number in past.taken and past.taken[number].actor:
                how = f"as a fork of {past.taken[number].actor!r}"
            elif self._sent_from(command) < keys_from:
                how = _TOO_OLD
            elif number in gaps:
                how = "did not see it arrive, and sent an equal one"
            else:
                continue
            raise InvalidArgument(
                f"{signalled}, {how}, so this retry might send that twice. To send it again, fork "
                f"the run at step {step}. Otherwise retry it with no step, or with one after "
                f"{number}"
            )

    def _gaps(self) -> set[int]:
        """Return the steps whose occurrence the target may lack, though it has a higher one.

        A retry that sent the signal only once would give it that occurrence, and so deliver it.
        """
        past = self._past
        delivered = {
            _Identity.of(self._sent[it.step])
            for it in past.events
            if it.kind == history.KIND_RESULT and it.step in self._sent
            if not (it.HasField("failure") or feeding.is_mark(it, past.taken))
        }
        highest = dict(sorted(map(_Identity.of, self._not_refused + self._spare)))
        return {
            number
            for number, command in self._sent.items()
            if (it := _Identity.of(command)) not in delivered
            if it.occurrence < highest.get(it.message, 0)
        }

    def _sent_from(self, command: Event) -> float:
        """Return the earliest time at which any execution may have sent this signal."""
        return self._past.source.started_at or command.at


def _children_from(past: Failed, step: int) -> Iterable[str]:
    """Yield the ids of the children from this step on, but for detached ones."""
    for event in past.events:
        if event.kind == history.KIND_CHILD_STARTED and event.step >= step:
            command = past.issued.get(event.step)
            if command is not None and not command.options.detached:
                yield event.run_id
