"""Keeps what a run's signals and cancels must know of its retries, to be told from repeats."""

from itertools import takewhile

from retoma.v1.storage_pb2 import RetrySpan, RunState

# They are in the run's header, which is written at every commit.
_KEPT = 100


def begin(state: RunState, now: float, step: int, last_send: int) -> None:
    """Note a retry of an ended run, whose last signal or cancel was the step `last_send`."""
    if spans := state.retry_spans:
        spans[-1].ended_at, spans[-1].last_send = state.closed_at, last_send
    spans.add(began_at=now, step=step)
    del spans[:-_KEPT]


def afresh_at(state: RunState, step: int) -> float:
    """Return when a retry was last told to run this step afresh, or zero."""
    return next((it.began_at for it in reversed(state.retry_spans) if 0 < it.step <= step), 0.0)


def cut_short_before(state: RunState, step: int) -> list[RetrySpan]:
    """List the retries that have ended since this step last sent anything."""
    return list(takewhile(lambda it: it.last_send < step, reversed(state.retry_spans[:-1])))
