"""Caches the timelines that somebody is looking at, so a refresh reads only new records."""

import asyncio
from dataclasses import dataclass, field, replace

from retoma._payloads import wire
from retoma._shared.errors import Unavailable
from retoma.v1.history_pb2 import Failure, Payload
from retoma.v1.run_service_pb2 import HistoryRequest, RunDescription
from retoma_server.views.timeline import Row, Timeline
from retoma_server.web.console.visit import Visit

# A longer history is shown in parts, which bounds the time and memory that one takes.
PART_RECORDS = 25_000
LONGEST_KEPT = 2000
_READ = 500
_MOST_TIMELINES = 4
_IDLE = 60.0


@dataclass
class Folded:
    """Holds the timeline of one part of a history, and how far that part has been read."""

    next: int
    timeline: Timeline = field(default_factory=Timeline)
    # The record that last changed each row, which has its payload in full.
    records: dict[Row, int] = field(default_factory=dict)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    expiry: asyncio.TimerHandle | None = None


class Foldings:
    """Keeps a few timelines up to date, and forgets those that nobody has asked for lately."""

    def __init__(self) -> None:
        self._kept: dict[tuple[str, int], Folded] = {}

    async def of(self, visit: Visit, run: RunDescription, part: int) -> Folded:
        start = run.first_record + part * PART_RECORDS
        end = min(start + PART_RECORDS, run.records)
        folded = self._touch((run.execution, start))
        async with folded.lock:
            while folded.next < end:
                size = min(_READ, end - folded.next)
                request = HistoryRequest(id=run.run.id, start=folded.next, page_size=size)
                page = await visit.call("History", request)
                if page.execution != run.execution or not page.records:
                    raise Unavailable("the run's history was deleted meanwhile: reload the page")
                for number, record in enumerate(page.records, folded.next):
                    for row in folded.timeline.add([record]):
                        _lighten(row)
                        folded.records[row] = number
                folded.next = page.next
        return folded

    def _touch(self, key: tuple[str, int]) -> Folded:
        folded = self._kept[key] = self._forget(key) or Folded(next=key[1])
        folded.expiry = asyncio.get_running_loop().call_later(_IDLE, self._forget, key)
        if len(self._kept) > _MOST_TIMELINES:
            # The shortest is the cheapest to read again.
            others = (it for it in self._kept if it != key)
            self._forget(min(others, key=lambda it: self._kept[it].next - it[1]))
        return folded

    def _forget(self, key: tuple[str, int]) -> Folded | None:
        if (folded := self._kept.pop(key, None)) and folded.expiry:
            folded.expiry.cancel()
        return folded


def _lighten(row: Row) -> None:
    """Copy a row's payload and failures, so that it keeps no page of history in memory."""
    if row.payload is not None:
        row.payload = _beginning(row.payload)
    if row.failure is not None:
        row.failure = _copy(row.failure)
    if attempts := row.failed_attempts:
        attempts[-1] = replace(attempts[-1], failure=_copy(attempts[-1].failure))


def _beginning(payload: Payload) -> Payload:
    if wire.is_opaque(payload):
        return wire.of_bytes(b"", encoding=payload.encoding)
    return wire.of_text(wire.text_of(payload)[: LONGEST_KEPT + 1])


def _copy(failure: Failure) -> Failure:
    return Failure.FromString(failure.SerializeToString())
