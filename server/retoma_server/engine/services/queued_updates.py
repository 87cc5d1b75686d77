"""Offers queued updates again after a deploy, since other code may be ready for them."""

from contextlib import suppress

from retoma._shared.errors import RunNotFound
from retoma_server.core import lanes
from retoma_server.core.updates import OfferQueued
from retoma_server.engine.jobs import Unstorable
from retoma_server.engine.runtime import Runtime
from retoma_server.engine.service import Occasion, Service

_MOST_PER_LANE = 100_000


class QueuedUpdates(Service):
    """Wakes the runs with queued updates whenever a worker of their workflow comes or goes."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        # By lane, the workers that there were when its updates were last offered.
        self._seen: dict[str, set[str]] = {}
        self._workers: set[str] = set()

    def start(self) -> None:
        self._offer_soon = self._runtime.tasks.when(self._offer)

    def rescan(self, occasion: Occasion) -> None:
        if self._workers != self._runtime.membership.workers.keys():
            self._offer_soon()

    async def _offer(self) -> None:
        runtime, serving = self._runtime, dict[str, set[str]]()
        workers = dict(runtime.membership.workers)
        for id, worker in workers.items():
            for workflow in worker.info.workflows:
                lane = lanes.of_updates(worker.namespace, workflow.queue, workflow.name)
                serving.setdefault(lane, set()).add(id)
        # One that has left still counts while it holds work: its last report may queue an update.
        left = {id for id in self._workers - workers.keys() if await runtime.store.runs.held_by(id)}
        for lane, ids in serving.items():
            ids |= left & self._seen.get(lane, set())
        if changed := [lane for lane in serving if serving[lane] != self._seen.get(lane)]:
            wanted = [(lane, 0.0, _MOST_PER_LANE) for lane in changed]
            for key in dict.fromkeys(row.run for row in await runtime.store.runs.queued(wanted, 0)):
                with suppress(RunNotFound, Unstorable):
                    await runtime.apply(key, OfferQueued())
        self._seen, self._workers = serving, workers.keys() | left
