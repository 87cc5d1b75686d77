"""Matching work to the workers that poll this server.

A decision places its work directly, in its own commit, when a worker has room and nothing older
waits. Otherwise the work waits in its lane in Postgres, and a scan claims it, oldest first.
"""

import asyncio
from collections import Counter
from collections.abc import Container, Iterable
from operator import attrgetter
from time import monotonic

from retoma._shared.clock import Clock
from retoma.v1.storage_pb2 import Suspicion
from retoma_server.core import lanes
from retoma_server.core.placement import Claim
from retoma_server.core.run import TURN
from retoma_server.engine.committer import Committer
from retoma_server.engine.jobs import Job
from retoma_server.engine.membership import Directory, KnownWorker
from retoma_server.engine.sessions import Session
from retoma_server.engine.tasks import Tasks
from retoma_server.store.base import Queued, RunStore

_SCAN_LIMIT = 500
_RESERVATION = 0.5
# As for timers, scans resume near the lane's head, and now and then from the beginning.
_OVERLAP = 2.0
_FULL_SCAN_EVERY = 30.0
# Sooner with peers: a head may have passed rows that another server reserved and never claimed.
_SHARED_FULL_SCAN_EVERY = 5.0
# Room that has been taken for this long is checked against the database.
_AUDIT_AFTER = 3.0


class Dispatcher:
    def __init__(self, store: RunStore, clock: Clock, directory: Directory) -> None:
        self._store = store
        self._clock = clock
        self._directory = directory
        self.sessions: dict[str, Session] = {}
        self._by_lane: dict[str, list[Session]] = {}
        # Lanes that are known to hold work, and lanes that may have gained some since their scan.
        self._backlog: set[str] = set()
        self._unscanned: set[str] = set()
        self._heads: dict[str, float] = {}
        # Rows that a scan reserved and had no room for. The reservation hides them from the next.
        self._spare: dict[str, list[Queued]] = {}
        self._heads_since = monotonic()
        # Whether mail reaches a worker that polls another server at once.
        self.hinted = False

    def start(self, tasks: Tasks, committer: Committer) -> None:
        self._committer = committer
        self._scan_soon = tasks.when(self._scan)

    # Sessions

    def open(self, worker: KnownWorker) -> Session:
        session = self.sessions[worker.info.id] = Session(worker)
        for lane in session.lanes:
            self._by_lane.setdefault(lane, []).append(session)
        return session

    def close(self, worker: str) -> None:
        if (session := self.sessions.pop(worker, None)) is None:
            return
        session.wake()
        for lane in session.lanes:
            self._by_lane[lane].remove(session)
            if not self._by_lane[lane]:
                del self._by_lane[lane]
                self._backlog.discard(lane)
                self._unscanned.discard(lane)
                self._heads.pop(lane, None)
                self._spare.pop(lane, None)

    def serving(self, lane: str) -> list[Session]:
        return [session for session in self._by_lane.get(lane, ()) if session.usable]

    # Placing

    def place(
        self,
        lane: str,
        run: bytes,
        step: int,
        *,
        prefer: str = "",
        avoid: Container[str] = (),
        queued: bool = False,
        suspicion: Suspicion | None = None,
    ) -> str | None:
        if suspicion is not None:
            return self._place_suspect(lane, run, step, suspicion) if queued else None
        turn = step == TURN
        may_pass = queued or lane not in self._backlog
        session = self.sessions.get(prefer)
        if session is not None and session.usable:
            if (
                (may_pass or turn)
                and session.room(turns=turn) > 0
                and lane in session.lanes
                and prefer not in avoid
            ):
                session.take(run, step)
                return prefer
        elif turn and prefer and session is None and self.hinted and self._live(prefer, lane):
            return prefer
        if not may_pass:
            return None
        best, most = None, 0
        for session in self._by_lane.get(lane, ()):
            room = session.room(turns=turn)
            # A new run goes where its activities will find room too.
            score = room + (session.room(turns=False) if turn else 0)
            if room > 0 and (best is None or score > most) and session.id not in avoid:
                best, most = (session, score) if session.usable else (best, most)
        if best is None:
            return self._untried_elsewhere(lane, avoid) if avoid else None
        best.take(run, step)
        return best.id

    def _place_suspect(self, lane: str, run: bytes, step: int, suspicion: Suspicion) -> str | None:
        """Choose the least busy worker that may try it, or the one being cleared for it."""
        able = [session for session in self.serving(lane) if session.may_try(step, suspicion.group)]
        best = min(able, key=lambda it: (not it.reserved, len(it.tasks)), default=None)
        return best.id if best is not None and best.take_suspect(run, step, suspicion) else None

    def _untried_elsewhere(self, lane: str, avoid: Container[str]) -> str | None:
        """For a blocked run: the code that fits it may be polling another server."""
        for worker in self._directory.workers:
            if worker not in avoid and worker not in self.sessions and self._live(worker, lane):
                return worker
        return None

    def _live(self, worker: str, lane: str) -> bool:
        known = self._directory.workers.get(worker)
        return (
            bool(self._directory.peers)
            and known is not None
            and lane in known.lanes
            and known.member.expires_at > self._clock.now()
        )

    # Lanes

    def queued_in(self, names: Iterable[str], *, certain: bool = True) -> None:
        """These lanes have work, or with `certain` false, may have."""
        if served := [lane for lane in names if lane in self._by_lane]:
            self._unscanned.update(served)
            if certain:
                self._backlog.update(served)
            self._scan_soon()

    def room_freed(self) -> None:
        if self._backlog:
            self._scan_soon()

    def probe(self) -> None:
        """Look in every lane, in case a hint was lost."""
        every = _SHARED_FULL_SCAN_EVERY if self._directory.peers else _FULL_SCAN_EVERY
        if monotonic() - self._heads_since > every:
            self.rewind()
        self.queued_in(self._by_lane, certain=False)

    def rewind(self) -> None:
        """Scan each lane from its beginning next. Work may have been stored behind its head."""
        self._heads, self._heads_since = {}, monotonic()

    def committed(self, age: float) -> None:
        if age > _OVERLAP / 2:
            self.rewind()
        self.room_freed()

    async def audit(self) -> None:
        """Forget workers that have gone, and free room that ended work still takes."""
        for worker, session in list(self.sessions.items()):
            # Its mail would be stale by the time that a worker which has failed over came back.
            if worker not in self._directory.workers or session.deserted:
                self.close(worker)
        old = monotonic() - _AUDIT_AFTER
        for session in list(self.sessions.values()):
            taken = {item: at for item, at in (session.turns | session.tasks).items() if at < old}
            if not taken:
                continue
            held = {(row.run, row.step) for row in await self._store.held_by(session.id)}
            current = session.turns | session.tasks
            for item, at in taken.items():
                if current.get(item) == at:
                    (session.take if item in held else session.release)(*item)

    def room_in(self, lane: str) -> int:
        turns = lane.startswith(lanes.TURN)
        return min(_SCAN_LIMIT, sum(max(0, s.room(turns=turns)) for s in self.serving(lane)))

    async def _scan(self) -> None:
        rooms = {
            lane: room for lane in self._backlog | self._unscanned if (room := self.room_in(lane))
        }
        if not rooms:
            return
        self._unscanned -= rooms.keys()
        began, heads = self._clock.now(), self._heads
        wanted = {
            lane: max(0, room - len(self._spare.get(lane, ()))) for lane, room in rooms.items()
        }
        asked = [(lane, heads.get(lane, 0.0), count) for lane, count in wanted.items() if count]
        reserve_for = _RESERVATION if self._directory.peers else 0
        try:
            fresh = await self._store.queued(asked, reserve_for) if asked else []
        except BaseException:
            self._unscanned |= rooms.keys()
            raise
        counts = Counter(row.lane for row in fresh)
        spare = [row for lane in rooms for row in self._spare.pop(lane, ())]
        rows = sorted(dict.fromkeys(spare + fresh), key=attrgetter("since"))
        claimed = await self._claim(rows)
        found: dict[str, list[Queued]] = {lane: [] for lane in rooms if lane in self._by_lane}
        for row in rows:
            found.get(row.lane, []).append(row)
        for lane, items in found.items():
            heads[lane] = min(items[0].since if items else began, began) - _OVERLAP
            left = [row for row in items if not claimed.get(row)]
            if left and reserve_for:
                # A claim that failed although there is room was for work that has gone.
                full = not self.room_in(lane)
                self._spare[lane] = [row for row in left if full or row not in claimed]
            if left or counts[lane] == wanted[lane]:
                self._backlog.add(lane)
            elif lane not in self._unscanned:
                self._backlog.discard(lane)
        if any(claimed.values()):
            self.room_freed()

    async def _claim(self, rows: list[Queued]) -> dict[Queued, bool]:
        """Try as many as there is room for. Lanes share workers, so that may not be all."""
        usable = [session for session in self.sessions.values() if session.usable]
        room = {
            turns: sum(max(0, session.room(turns=turns)) for session in usable)
            for turns in (False, True)
        }
        chosen = []
        for row in rows:
            room[row.step == TURN] -= 1
            if room[row.step == TURN] >= 0:
                chosen.append(row)
        claims = [self._committer.apply(Job(row.run, Claim(row.step))) for row in chosen]
        results = await asyncio.gather(*claims, return_exceptions=True)
        return {row: result is True for row, result in zip(chosen, results, strict=True)}
