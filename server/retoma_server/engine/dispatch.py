"""Matches work to the workers that poll this server.

Theory of operation. Each worker that polls here has a `WorkerSession`, which counts how much room
the worker has. A decision that makes work asks `place` for a worker. If one has room and nothing
waits for it, the assignment is written in that decision's own commit, so most work is never queued.

Otherwise the work is stored in its lane, and the lane is noted as having a backlog. Whenever room
is freed, a scan reads the items that are next in turn (see `core/fairness.py`), and applies a
`Claim` to each. A claim is an ordinary decision under the run's version, so two servers cannot give
out the same item.

All that is kept here is a cache. Room is audited against the store, and every lane is probed at
each heartbeat, so a lost hint or a commit of unknown outcome costs only time.
"""

import asyncio
from collections import Counter
from collections.abc import Container, Iterable
from time import monotonic

from retoma._shared.clock import Clock
from retoma.v1.storage_pb2 import Hints, Suspicion
from retoma_server.core import lanes
from retoma_server.core.fairness import least_size
from retoma_server.core.lanes import LaneKind
from retoma_server.core.placement import Claim, Redeliver
from retoma_server.core.run import TURN, Changes, Run
from retoma_server.engine.committer import Committer
from retoma_server.engine.hints import HintSender
from retoma_server.engine.jobs import Job
from retoma_server.engine.lane_reader import OVERLAP, LaneReader
from retoma_server.engine.membership import KnownWorker, Membership
from retoma_server.engine.service import Occasion, Service
from retoma_server.engine.sessions import WorkerSession
from retoma_server.engine.tasks import Tasks
from retoma_server.store.base import Queued, Store

_SCAN_LIMIT = 500
# Room that has been taken for this long is checked against the database.
_AUDIT_AFTER = 3.0


class Dispatcher(Service):
    """Keeps the sessions of the workers that poll here, and gives them work."""

    def __init__(
        self, store: Store, clock: Clock, membership: Membership, hints: HintSender
    ) -> None:
        self._hints = hints
        self._store = store.runs
        self._reader = LaneReader(store, clock, membership)
        self._clock = clock
        self._membership = membership
        self.sessions: dict[str, WorkerSession] = {}
        self._by_lane: dict[str, list[WorkerSession]] = {}
        # Lanes that are known to hold work, and lanes that may have gained some since their scan.
        self._backlog: set[str] = set()
        self._unscanned: set[str] = set()
        # Whether mail reaches a worker that polls another server at once.
        self.hinted = False

    def attach(self, tasks: Tasks, committer: Committer, heartbeat: float) -> None:
        """Take the commit loop, which is made later because it places work through this."""
        self._committer = committer
        self._scan_soon = tasks.when(self._scan)
        tasks.every(heartbeat, self._audit)

    def on_commit(self, run: Run, changes: Changes) -> None:
        for lane in changes.lanes:
            if lanes.kind_of(lane) in lanes.WORK:
                home, flow = lanes.split(lane)
                if flow and home in self._by_lane:
                    self._reader.with_flows.add(home)
                self.queued_in([home])
                self._hints.send(Hints(lanes=[home], lanes_with_flows=[home] if flow else ()))

    def on_hint(self, hints: Hints) -> None:
        self._reader.with_flows.update(self._by_lane.keys() & hints.lanes_with_flows)
        self._scan_for(hints.lanes)
        for mail in hints.mail:
            if (session := self.sessions.get(mail.worker)) is None:
                continue
            if mail.HasField("stop"):
                session.release(mail.run, mail.stop.step)
                session.post(mail.stop)
            else:
                self._committer.submit(Job(mail.run, Redeliver(mail.worker, mail.step)))

    def rescan(self, occasion: Occasion) -> None:
        if occasion is not Occasion.MEMBERSHIP:
            self._probe()

    # Sessions

    def open(self, worker: KnownWorker) -> WorkerSession:
        session = self.sessions[worker.info.id] = WorkerSession(worker)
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
                self._reader.forget(lane)

    def drain(self) -> None:
        """Give out no more work, and end every poll."""
        for session in self.sessions.values():
            session.draining = True
            session.wake()

    def serving(self, lane: str) -> list[WorkerSession]:
        return [session for session in self._by_lane.get(lane, ()) if session.usable]

    def are_workers_elsewhere(self, namespace: str) -> bool:
        """Return whether the namespace has workers, and all of them poll other servers."""
        return (
            bool(self._membership.peers)
            and not any(it.namespace == namespace and it.usable for it in self.sessions.values())
            and any(it.namespace == namespace for it in self._membership.workers.values())
        )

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
        size: int = 0,
    ) -> str | None:
        if suspicion is not None:
            return self._place_suspect(lane, run, step, suspicion) if queued else None
        turn = step == TURN
        may_pass = queued or lane not in self._backlog
        session = self.sessions.get(prefer)
        if session is not None and session.usable:
            if (
                (turn or queued or not self._backlog or self._is_clear(session))
                and session.room(turns=turn) > 0
                and lane in session.lanes
                and prefer not in avoid
                and (not size or session.free_bytes(turns=turn) > 0)
            ):
                session.take(run, step, size)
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
            if (
                room > 0
                and (best is None or score > most)
                and session.id not in avoid
                and session.usable
                and (turn or queued or self._is_clear(session))
                and (not size or session.free_bytes(turns=turn) > 0)
            ):
                best, most = session, score
        if best is None:
            return self._untried_elsewhere(lane, avoid) if avoid else None
        best.take(run, step, size)
        return best.id

    def _is_clear(self, session: WorkerSession) -> bool:
        """Return whether no attempt waits for this worker, in any of its lanes."""
        return not any(
            lane in session.lanes and lanes.kind_of(lane) is not LaneKind.TURN
            for lane in self._backlog
        )

    def _place_suspect(self, lane: str, run: bytes, step: int, suspicion: Suspicion) -> str | None:
        """Choose the least busy worker that may try it, or the one being cleared for it."""
        able = [session for session in self.serving(lane) if session.may_try(step, suspicion.group)]
        best = min(able, key=lambda it: (not it.reserved, len(it.tasks)), default=None)
        return best.id if best is not None and best.take_suspect(run, step, suspicion) else None

    def _untried_elsewhere(self, lane: str, avoid: Container[str]) -> str | None:
        """Find a worker of another server that has not failed a blocked run, and so may fit it."""
        for worker in self._membership.workers:
            if worker not in avoid and worker not in self.sessions and self._live(worker, lane):
                return worker
        return None

    def _live(self, worker: str, lane: str) -> bool:
        known = self._membership.workers.get(worker)
        return (
            bool(self._membership.peers)
            and known is not None
            and lane in known.lanes
            and known.member.expires_at > self._clock.now()
        )

    # Lanes

    def queued_in(self, names: Iterable[str], *, certain: bool = True) -> None:
        """Note that these lanes have work or, with `certain` false, that they may have."""
        served = self._scan_for(names)
        (self._backlog if certain else self._reader.with_flows).update(served)

    def _scan_for(self, names: Iterable[str]) -> list[str]:
        """Have those of these lanes read that a worker here serves, and return them."""
        if served := [lane for lane in names if lane in self._by_lane]:
            self._unscanned.update(served)
            self._scan_soon()
        return served

    def room_freed(self) -> None:
        if self._backlog:
            self._scan_soon()

    def _probe(self) -> None:
        """Look in every lane, in case a hint was lost."""
        self._reader.rewind_if_due()
        self.queued_in(self._by_lane, certain=False)

    def rewind(self) -> None:
        """Scan each lane from its beginning next. Work may have been stored behind its head."""
        self._reader.rewind()

    def committed(self, age: float) -> None:
        if age > OVERLAP / 2:
            self.rewind()
        self.room_freed()

    async def _audit(self) -> None:
        """Forget workers that have gone, and free room that ended work still takes."""
        for worker, session in list(self.sessions.items()):
            # Its mail would be stale by the time that a worker which has failed over came back.
            if worker not in self._membership.workers or session.deserted:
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
        turns = lanes.kind_of(lane) is LaneKind.TURN
        return min(_SCAN_LIMIT, sum(max(0, s.room(turns=turns)) for s in self.serving(lane)))

    def _free_bytes(self, lane: str) -> int:
        turns = lanes.kind_of(lane) is LaneKind.TURN
        able = (session for session in self.serving(lane) if session.room(turns=turns) > 0)
        return sum(max(0, session.free_bytes(turns=turns)) for session in able)

    async def _scan(self) -> None:
        rooms = {
            lane: room for lane in self._backlog | self._unscanned if (room := self.room_in(lane))
        }
        # A lane that cannot be read for want of room may hold work that nothing should pass.
        self._backlog |= self._unscanned - rooms.keys()
        if not rooms:
            return
        self._unscanned -= rooms.keys()
        try:
            reading = await self._reader.read(rooms, self._free_bytes)
        except BaseException:
            self._unscanned |= rooms.keys()
            raise
        claimed = await self._claim(reading.rows)
        full = {lane for lane in rooms if not self.room_in(lane)}
        for row in reading.rows:
            if claimed.get(row):
                self._reader.served(row)
            elif (lane := lanes.split(row.lane)[0]) in self._by_lane:
                reading.unfinished.add(lane)
                # A claim that failed although there is room was for work that has gone.
                if lane in full or row not in claimed:
                    self._reader.put_back(lane, row)
        for lane in rooms.keys() & self._by_lane.keys():
            if lane in reading.unfinished:
                self._backlog.add(lane)
            elif lane not in self._unscanned:
                self._backlog.discard(lane)
        if any(claimed.values()):
            self.room_freed()

    async def _claim(self, rows: list[Queued]) -> dict[Queued, bool]:
        """Try as many as there is room for. Lanes share workers, so that may not be all."""
        serving = {lane: self.serving(lanes.split(lane)[0]) for lane in {row.lane for row in rows}}
        promised: Counter[tuple[str, bool]] = Counter()
        chosen: list[Queued] = []
        promised_bytes: Counter[tuple[str, bool]] = Counter()
        for row in rows:
            turn, sessions, size = row.step == TURN, serving[row.lane], least_size(row.lane)
            while sessions and (
                sessions[-1].room(turns=turn) <= promised[taker := (sessions[-1].id, turn)]
                or (size and sessions[-1].free_bytes(turns=turn) <= promised_bytes[taker])
            ):
                sessions.pop()
            if sessions and len(chosen) < _SCAN_LIMIT:
                promised[taker] += 1
                promised_bytes[taker] += size
                chosen.append(row)
        claims = [self._committer.apply(Job(row.run, Claim(row.step))) for row in chosen]
        results = await asyncio.gather(*claims, return_exceptions=True)
        return {row: result is True for row, result in zip(chosen, results, strict=True)}
