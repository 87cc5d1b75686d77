"""Serves the Queues call, which shows who is polling and what waits for them."""

from collections import Counter

from retoma.v1.history_pb2 import Empty
from retoma.v1.run_service_pb2 import Lane as LaneReport
from retoma.v1.run_service_pb2 import LiveWorker, QueueReport
from retoma_server.api.caller import Caller
from retoma_server.api.explain import unserved
from retoma_server.core import lanes
from retoma_server.core.lanes import Lane, LaneKind
from retoma_server.engine.engine import Engine
from retoma_server.store.stats import Backlog

MOST_COUNTED = 10_000
_MOST_LANES = 200
_KINDS = {LaneKind.TURN: "workflow", LaneKind.INLINE: "step", LaneKind.ACTIVITY: "activity"}


class Queues:
    """Reports a namespace's live workers, and the backlog of each of its lanes."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def queues(self, caller: Caller, request: Empty) -> QueueReport:
        engine, store = self._engine, self._engine.store.stats
        workers = {
            name: worker
            for name, worker in sorted(engine.membership.workers.items())
            if worker.namespace == caller.namespace
        }
        pollers = Counter(lane for worker in workers.values() for lane in worker.lanes)
        # Lanes of inline steps and of pinned builds are news only while something waits in them.
        found = {
            lane: Backlog(lane, 0, 0.0)
            for lane in pollers
            if not Lane.parse(lane).build and lanes.kind_of(lane) is not LaneKind.INLINE
        }
        for kind in _KINDS:
            prefix = lanes.prefix(kind, caller.namespace)
            for backlog in await store.backlogs(prefix, _MOST_LANES, MOST_COUNTED):
                found[backlog.lane] = backlog
        for home, waiting, oldest in await self._at_limits(caller.namespace):
            _, others, since = found.get(home, Backlog(home, 0, 0.0))
            since = min(since, oldest) if others else oldest
            found[home] = Backlog(home, min(waiting + others, MOST_COUNTED), since)
        held = await store.holdings(workers, MOST_COUNTED)

        report = QueueReport(now=engine.clock.now())
        for lane, waiting, oldest in found.values():
            kind, _, queue, name, build = Lane.parse(lane)
            report.lanes.append(
                LaneReport(
                    queue=queue,
                    kind=_KINDS[kind],
                    name=name,
                    build=build,
                    backlog=waiting,
                    more=waiting >= MOST_COUNTED,
                    oldest=oldest,
                    workers=pollers[lane],
                    warning=unserved(engine, lane),
                )
            )
        report.lanes.sort(key=lambda lane: (lane.queue, lane.name, lane.kind, lane.build))
        for name, worker in workers.items():
            info = worker.info
            report.workers.append(
                LiveWorker(
                    id=name,
                    build=info.build,
                    concurrency=info.concurrency,
                    held=held[name],
                    joined_at=worker.member.joined_at,
                    queues=sorted({each.queue for each in (*info.workflows, *info.activities)}),
                    workflows=sorted(each.name for each in info.workflows),
                    activities=sorted(each.name for each in info.activities),
                )
            )
        return report

    async def _at_limits(self, namespace: str) -> list[Backlog]:
        """List what waits for permits, under the lane that it joins once it has them."""
        prefix = lanes.prefix(LaneKind.PERMIT, namespace)
        found = await self._engine.store.stats.backlogs(prefix, _MOST_LANES, MOST_COUNTED)
        return [backlog._replace(lane=lanes.home_of(backlog.lane)) for backlog in found]
