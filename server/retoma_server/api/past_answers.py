"""Looks through a run's past answers, to tell who gave which and what became of a wait."""

from collections.abc import AsyncIterator

from retoma._shared.protocol import ReadKey, read_key
from retoma.v1 import history_pb2 as history
from retoma.v1.history_pb2 import Event, Record, Rejection
from retoma_server.core import hooks, waits
from retoma_server.core.reading import Unread
from retoma_server.engine.engine import Engine

_PAGE = 200
# What happened further back than this many records is not looked for.
_FURTHEST = 10_000
# A record has the worker's time, which may differ a little from the server's.
_CLOCK_SLACK = 5.0


async def given_by(engine: Engine, key: bytes, request_id: str) -> Event | None:
    """Find the answer that a call gave to a run, with `options.rejection` if the run rejected it.

    It has no payload if only its dedupe key is left, as after a restart.
    """
    if (found := await engine.apply(key, Unread(request_id))) is None:
        return None
    state, inbox = found
    for event in reversed(inbox):
        if event.request_id == request_id:
            return event
    rejected: dict[ReadKey, Rejection] = {}
    async for record in _newest_first(engine, key, state.records):
        for read in record.reads:
            if read.options.HasField("rejection"):
                rejected[read_key(read)] = read.options.rejection
        for event in reversed(record.events):
            if event.request_id == request_id:
                if read_key(event) in rejected:
                    event.options.rejection.CopyFrom(rejected[read_key(event)])
                return event
    return Event(request_id=request_id)


async def fate_of_wait(engine: Engine, key: bytes, name: str, since: float) -> str:
    """Say what became of a wait for a signal, as the end of a sentence."""
    found = await engine.apply(key, Unread())
    assert found is not None
    state, later = found
    timeouts: set[int] = set()
    async for record in _newest_first(engine, key, state.records):
        later[:0] = [event for event in record.events if event.at >= since - _CLOCK_SLACK]
        if record.turn and record.at <= since:  # the turn that began to wait
            events = record.events
            timeouts = {
                e.step for e in events if (e.kind, e.name) == (history.KIND_TIMER, "timeout")
            }
            break
    signals = [e for e in later if e.kind == history.KIND_SIGNAL and e.name == name]
    for event in reversed(signals):
        if waits.is_same(event.started_at, since):
            return hooks.answered_by(event)
    for event in later:
        if event.kind == history.KIND_TIMER_FIRED and event.step in timeouts:
            return "has timed out"
        is_plain = event.kind == history.KIND_SIGNAL and not event.started_at
        if is_plain and event.name == name and event.at >= since:
            return hooks.answered_by(event)
    if state.cancel_stage:
        return f"was closed: {state.cancel.message}"
    return "is over: the run has moved on"


async def _newest_first(engine: Engine, key: bytes, end: int) -> AsyncIterator[Record]:
    for until in range(end, max(0, end - _FURTHEST), -_PAGE):
        start = max(0, until - _PAGE)
        bodies: list[bytes] = []
        while start + len(bodies) < until:
            if not (page := await engine.store.runs.history(key, start + len(bodies), until)):
                break  # retention has trimmed it
            bodies += page
        for body in reversed(bodies):
            yield Record.FromString(body)
