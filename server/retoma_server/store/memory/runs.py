"""Keeps and finds runs in memory."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from heapq import nlargest, nsmallest
from itertools import takewhile
from math import inf

from retoma.v1.history_pb2 import STATUS_BLOCKED
from retoma.v1.run_service_pb2 import BulkRequest, ListRequest
from retoma.v1.storage_pb2 import RunState
from retoma_server.core.run import PAGE_BYTES, PAGE_SIZE, SMALL_INPUT, Run, Wanted
from retoma_server.store.base import (
    FEW_ITEMS,
    HISTORY_PAGE_BYTES,
    SHORT_RECORD,
    Committed,
    Ending,
    Found,
    Holding,
    Hook,
    Loaded,
    Queued,
    ShortHistory,
)
from retoma_server.store.listing import Listed
from retoma_server.store.memory.clock import SkippableClock
from retoma_server.store.memory.refusals import require_storable
from retoma_server.store.memory.tables import ItemRow, RunRow, Tables
from retoma_server.store.rows import rows_of


class MemoryRuns:
    """Implements `RunStore` in memory."""

    def __init__(self, clock: SkippableClock) -> None:
        self._now = clock.now
        self.tables = Tables()

    async def commit(self, runs: Sequence[Run], version: int) -> Committed:
        rows = rows_of(runs, version)
        require_storable((rows, [run.labels for run in runs]))
        return self.tables.commit(rows, self._now())

    async def load(self, wanted: Mapping[bytes, Wanted], due_before: float) -> dict[bytes, Loaded]:
        runs = self.tables.runs
        loaded = {key: _load(runs[key], wanted[key], due_before) for key in wanted if key in runs}
        for (key, number), (_, body) in self.tables.outbox.items():
            if key in loaded:
                loaded[key].outbox[number] = body
        return loaded

    async def find(self, namespace: str, run_id: str) -> Found | None:
        key = self.tables.ids.get((namespace, run_id))
        return None if key is None else Found(key, self.tables.runs[key].workflow)

    async def get(self, key: bytes) -> Listed | None:
        return self.listed(key) if key in self.tables.runs else None

    async def get_many(self, keys: Collection[bytes]) -> dict[bytes, Listed]:
        return {key: self.listed(key) for key in keys if key in self.tables.runs}

    async def search(
        self, namespace: str, request: ListRequest, parent: bytes | None, before: bytes, limit: int
    ) -> list[Listed]:
        require_storable((request.workflow, request.labels))
        keys = (
            key
            for key, run in self.tables.runs.items()
            if key < before
            and run.namespace == namespace
            and (run.has_its_id if parent is None else run.parent == parent)
            and matches(run, request)
        )
        return [self.listed(key) for key in nlargest(limit, keys)]

    async def history(self, key: bytes, start: int, end: int) -> list[bytes]:
        if (run := self.tables.runs.get(key)) is None:
            return []
        numbers = takewhile(run.history.__contains__, range(start, end))
        return list(_page(run.history, numbers, HISTORY_PAGE_BYTES).values())

    async def short_histories(self, wanted: Sequence[ShortHistory]) -> list[list[bytes]]:
        found = []
        for key, namespace, start, end in wanted:
            run = self.tables.runs.get(key)
            history = run.history if run is not None and run.namespace == namespace else {}
            bodies = [history.get(number, b"") for number in range(start, end)]
            found.append(bodies if all(0 < len(it) <= SHORT_RECORD for it in bodies) else [])
        return found

    async def input_chain(
        self, key: bytes, history: int, step: int, known: Collection[int]
    ) -> list[bytes]:
        rows = self.tables.runs[key].step_inputs if key in self.tables.runs else {}
        chain: list[bytes] = []
        while (row := rows.get((history, step))) is not None:
            chain.append(row[1])
            if row[0] >= step or row[0] in known:
                break
            step = row[0]
        return chain[::-1]

    async def unsettled(self, keys: Collection[bytes]) -> set[bytes]:
        runs = self.tables.runs
        return {key for key in keys if key in runs and not runs[key].settled}

    async def short_endings(self, keys: Collection[bytes]) -> list[Ending]:
        runs = {key: self.tables.runs[key] for key in keys if key in self.tables.runs}
        endings = [
            Ending(key, run.body, run.history[max(run.history)])
            for key, run in runs.items()
            if run.closed_at and run.history
        ]
        return [it for it in endings if max(len(it.header), len(it.record)) <= SHORT_RECORD]

    async def blocked(self, namespace: str, workflows: Collection[str]) -> list[bytes]:
        return [
            key
            for key, run in self.tables.runs.items()
            if (run.namespace, run.status) == (namespace, STATUS_BLOCKED)
            and run.workflow in workflows
        ]

    async def hook(self, namespace: str, token: str) -> Hook | None:
        return self.tables.hooks.get((namespace, token))

    async def queued(
        self, lanes: Sequence[tuple[str, float, int]], reserve_for: float
    ) -> list[Queued]:
        now, found = self._now(), []
        for lane, after, room in lanes:
            free = (
                (item.since, key, step)
                for key, step, item in self.items()
                if item.lane == lane
                and item.since >= after
                and not (reserve_for and item.reserved is not None and item.reserved >= now)
            )
            for since, key, step in nsmallest(room, free):
                found.append(Queued(lane, key, step, since))
                if reserve_for:
                    self.tables.runs[key].items[step].reserved = now + reserve_for
        return found

    async def due(self, after: float, before: float, limit: int) -> list[tuple[float, bytes, int]]:
        timed = ((item.due, key, step) for key, step, item in self.items() if item.due is not None)
        return nsmallest(limit, (row for row in timed if after <= row[0] < before))

    async def held_by(self, member: str) -> list[Holding]:
        return [
            Holding(key, step, item.claim, item.since)
            for key, step, item in self.items()
            if item.worker == member
        ]

    async def undelivered(self, sent_before: float) -> list[tuple[bytes, int, bytes]]:
        outbox = self.tables.outbox
        senders = {key for (key, _), (sent_at, _) in outbox.items() if sent_at < sent_before}
        return sorted((*row, body) for row, (_, body) in outbox.items() if row[0] in senders)

    async def delivered(self, messages: Iterable[tuple[bytes, int]]) -> None:
        for message in messages:
            self.tables.outbox.pop(message, None)

    def items(self) -> Iterator[tuple[bytes, int, ItemRow]]:
        """Yield every item of every run."""
        for key, run in self.tables.waiting.items():
            for step, item in run.items.items():
                yield key, step, item

    def listed(self, key: bytes) -> Listed:
        run = self.tables.runs[key]
        return Listed(key, RunState.FromString(run.body), dict(run.labels))


def _load(run: RunRow, wanted: Wanted, due_before: float) -> Loaded:
    loaded = Loaded(run.version, run.body, dedupe_keys=wanted.dedupe_keys & run.dedupe_keys.keys())
    first = set(nsmallest(FEW_ITEMS, (step for step in run.items if step > 0)))
    for step, item in sorted(run.items.items()):
        asked, due = step in wanted.steps, item.due is not None and item.due <= due_before
        if asked or due or wanted.whole or step <= 0 or step in first:
            loaded.items[step] = item.body
            if item.input is not None and (asked or len(item.input) <= SMALL_INPUT):
                loaded.inputs[step] = item.input
    if wanted.whole:
        loaded.inbox = dict(run.inbox)
    else:
        loaded.inbox = _page(run.inbox, nsmallest(PAGE_SIZE, run.inbox), PAGE_BYTES)
    return loaded


def _page(rows: dict[int, bytes], numbers: Iterable[int], most_bytes: int) -> dict[int, bytes]:
    """Return the rows that begin within the page."""
    page, size = {}, 0
    for number in numbers:
        if size >= most_bytes:
            break
        if number in rows:
            page[number] = rows[number]
            size += len(rows[number])
    return page


def matches(run: RunRow, request: ListRequest | BulkRequest) -> bool:
    return (
        (not request.statuses or run.status in request.statuses)
        and request.workflow in ("", run.workflow)
        and request.created_after <= run.created_at <= (request.created_before or inf)
        and dict(request.labels).items() <= run.labels.items()
    )
