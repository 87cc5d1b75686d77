"""Keeps what a run's signals and cancels must know of its retries, to be told from repeats."""

from dataclasses import dataclass
from itertools import takewhile

from retoma.v1.storage_pb2 import Message, RetrySpan, RunState
from retoma_server.core import repeats
from retoma_server.core.decision import Decision, Operation
from retoma_server.core.run import Run, Wanted

# They are in the run's header, which is written at every commit.
_KEPT = 100


def begin(state: RunState, now: float, step: int) -> None:
    """Note a retry of an ended run. Beyond the limit, the oldest retries share one span."""
    if spans := state.retry_spans:
        spans[-1].ended_at = state.closed_at
    spans.add(began_at=now, step=step, number=state.retries + 1)
    if len(spans) > _KEPT:
        oldest, second = spans[0], spans.pop(1)
        oldest.ended_at, oldest.number = second.ended_at, 0
        oldest.step = min(filter(None, (oldest.step, second.step)), default=0)


def afresh_at(state: RunState, step: int) -> float:
    """Return when a retry was last told to run this step afresh, or zero."""
    for span in reversed(state.retry_spans):
        if 0 < span.step <= step:
            # A merged span does not say which retry it was, so the latest is assumed.
            return span.ended_at if repeats.is_merged(span) else span.began_at
    return 0.0


def note_settled(run: Run, message: Message) -> None:
    """Remember that a later retry owes this signal or cancel to no execution that exists now."""
    if run.state.retry_spans:
        run.remember(_settled_key(message, run.state.retries))


def note_reused(run: Run, step: int) -> None:
    """Remember that this retry reused a signal or a cancel, and so had none to send."""
    if run.state.retry_spans:
        run.remember(_reused_key(step, run.state.retries))


@dataclass(slots=True)
class Unsettled(Operation[list[RetrySpan]]):
    """Asks a message's sender which retries have had it to send since one settled it."""

    message: Message

    def wants(self) -> Wanted:
        message = self.message
        numbers = [it.number for it in message.earlier_retries]
        keys = {_settled_key(message, it) for it in numbers}
        return Wanted(dedupe_keys=keys | {_reused_key(message.step, it) for it in numbers})

    def apply(self, decision: Decision) -> list[RetrySpan]:
        message, has_seen = self.message, decision.run.has_seen
        since_settled = takewhile(
            lambda it: not has_seen(_settled_key(message, it.number)),
            reversed(message.earlier_retries),
        )
        return [it for it in since_settled if not has_seen(_reused_key(message.step, it.number))]


def _reused_key(step: int, retry: int) -> str:
    return f"reused:{step}:{retry}"


def _settled_key(message: Message, retry: int) -> str:
    return f"settled:{repeats.digest(message.target_id, repeats.request_id_of(message))}:{retry}"
