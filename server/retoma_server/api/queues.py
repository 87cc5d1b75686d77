"""Queues: who is polling, and what is waiting for them."""

from collections import Counter

from retoma.v1.history_pb2 import Empty
from retoma.v1.run_service_pb2 import Lane, LiveWorker, QueueReport
from retoma_server.api.caller import Caller
from retoma_server.api.explain import unserved
from retoma_server.core import lanes
from retoma_server.engine.engine import Engine
from retoma_server.store.stats import Backlog

MOST_COUNTED = 10_000
_MOST_LANES = 200
_KINDS = {lanes.TURN: "workflow", lanes.INLINE: "step", lanes.ACTIVITY: "activity"}


class Queues:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def queues(self, caller: Caller, request: Empty) -> QueueReport:
        engine, store = self._engine, self._engine.store.overview
        workers = {
            name: worker
            for name, worker in sorted(engine.directory.workers.items())
            if worker.namespace == caller.namespace
        }
        pollers = Counter(lane for worker in workers.values() for lane in worker.lanes)
        # Lanes of inline steps and of pinned builds are news only while something waits in them.
        found = {
            lane: Backlog(lane, 0, 0.0)
            for lane in pollers
            if lane.endswith(lanes.SEPARATOR) and not lane.startswith(lanes.INLINE)
        }
        for kind in _KINDS:
            prefix = lanes.SEPARATOR.join((kind, caller.namespace, ""))
            for backlog in await store.backlogs(prefix, _MOST_LANES, MOST_COUNTED):
                found[backlog.lane] = backlog
        for home, waiting, oldest in await self._at_limits(caller.namespace):
            _, others, since = found.get(home, Backlog(home, 0, 0.0))
            since = min(since, oldest) if others else oldest
            found[home] = Backlog(home, min(waiting + others, MOST_COUNTED), since)
        held = await store.holdings(workers, MOST_COUNTED)

        report = QueueReport(now=engine.clock.now())
        for lane, waiting, oldest in found.values():
            kind, _, queue, name, build, *_ = lane.split(lanes.SEPARATOR)
            report.lanes.append(
                Lane(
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
        """What waits at each gate, under the lane that it joins once it is let through."""
        store, found = self._engine.store.overview, []
        for kind in (lanes.ACTIVITY, lanes.INLINE):
            prefix = lanes.SEPARATOR.join((lanes.GATE, kind, namespace, ""))
            for gate, waiting, oldest in await store.backlogs(prefix, _MOST_LANES, MOST_COUNTED):
                home = lanes.SEPARATOR.join(gate.split(lanes.SEPARATOR)[1:-1])
                found.append(Backlog(home, waiting, oldest))
        return found
