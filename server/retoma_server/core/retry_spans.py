"""Keeps what a run's signals and cancels must know of its retries, to be told from repeats."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from retoma._shared.errors import RunExists
from retoma._shared.protocol import SENDS, sent_value
from retoma.v1.history_pb2 import KIND_RESULT, KIND_SEND_CANCEL, Event
from retoma.v1.storage_pb2 import Message, RetrySpan, RunState
from retoma_server.core import repeats
from retoma_server.core.decision import Decision, Operation
from retoma_server.core.failed import Failed
from retoma_server.core.run import Run, Wanted

# They are in the run's header, which is written at every commit.
_KEPT = 100


class Sends(NamedTuple):
    """Holds the signals and cancels that an ended execution has not left owed."""

    # A later retry owes these to no execution that existed by then.
    settled: Sequence[Event] = ()
    # It had their results already, and so had nothing to send.
    reused: Sequence[Event] = ()

    @classmethod
    def of(cls, past: Failed) -> "Sends":
        sends = {step: it for step, it in past.issued.items() if it.kind in SENDS}
        settled = []
        for result in (it for it in past.events if it.kind == KIND_RESULT and it.step in sends):
            is_delivered = not (result.HasField("failure") or result.inherited)
            # Only the error that the run failed with has reached a person, who may send it.
            is_handed_over = (
                result.failure.type == RunExists.__name__ and result.step in past.causes
            )
            if is_delivered or is_handed_over:
                settled.append(sends[result.step])
        return cls(settled, [it for it in past.taken.values() if it.kind in SENDS])


def begin(run: Run, now: float, step: int, sends: Sends) -> None:
    """Note a retry of an ended run. Beyond the limit, the oldest retries share one span."""
    state = run.state
    if spans := state.retry_spans:
        spans[-1].ended_at = state.closed_at
        for what, commands in (("settled", sends.settled), ("reused", sends.reused)):
            for target_id, name in sorted({(it.run_id, request_id(state, it)) for it in commands}):
                run.remember(_key(what, target_id, name, state.retries))
    spans.add(began_at=now, number=state.retries + 1)
    if len(spans) > _KEPT:
        oldest, second = spans[0], spans.pop(1)
        oldest.ended_at, oldest.number = second.ended_at, 0
    if step:
        for later in [it for it in state.afresh_from if it > step]:
            del state.afresh_from[later]
        state.afresh_from[step] = now


def request_id(state: RunState, command: Event) -> str:
    """Return what names a signal or a cancel to its target. It is the same in a retry."""
    if state.keys_by_call:
        which, value = f"#{command.occurrence}", sent_value(command)
    else:  # a 0.1.0 worker neither counts occurrences nor sorts keys
        which, value = str(command.step), command.digest
    name = repeats.digest(f"{state.generation} {which}", command.name, value.hex())
    if command.kind != KIND_SEND_CANCEL:
        return name
    # Unlike a signal, a cancel is sent anew if asked: an undo must stop a run that has come back.
    afresh_at = (at for step, at in state.afresh_from.items() if step <= command.step)
    return f"{name}:{max(afresh_at, default=0)!r}"


@dataclass(slots=True)
class Unsettled(Operation[list[RetrySpan]]):
    """Asks a message's sender which retries have had it to send since one settled it."""

    message: Message

    def wants(self) -> Wanted:
        spans = self.message.earlier_retries
        keys = {self._key(what, span) for span in spans for what in ("settled", "reused")}
        return Wanted(dedupe_keys=keys)

    def apply(self, decision: Decision) -> list[RetrySpan]:
        has_seen, spans = decision.run.has_seen, reversed(self.message.earlier_retries)
        since_settled = takewhile(lambda it: not has_seen(self._key("settled", it)), spans)
        return [it for it in since_settled if not has_seen(self._key("reused", it))]

    def _key(self, what: str, span: RetrySpan) -> str:
        return _key(what, self.message.target_id, repeats.request_id_of(self.message), span.number)


def _key(what: str, target_id: str, request_id: str, retry: int) -> str:
    return f"{what}:{repeats.digest(target_id, request_id)}:{retry}"
