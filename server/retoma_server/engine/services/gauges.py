"""Updates the gauges that take queries every few seconds, so that a scrape costs none."""

from retoma_server.core import lanes
from retoma_server.core.lanes import LaneKind
from retoma_server.engine.runtime import Runtime
from retoma_server.engine.service import Service

_READ_HEARTBEATS = 10
_MOST_LANES = 100
_MOST_ITEMS = 10_000
_KINDS = {
    LaneKind.TURN: "turn",
    LaneKind.ACTIVITY: "activity",
    LaneKind.INLINE: "inline",
    LaneKind.PERMIT: "limited",
    LaneKind.SUSPECT: "suspect",
}


class Gauges(Service):
    """Publishes the state of this server and of the store as Prometheus gauges."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def start(self) -> None:
        runtime = self._runtime
        read, membership = runtime.metrics.read, runtime.membership
        read("retoma_database_up", "1 while Postgres answers", lambda: membership.healthy)
        read("retoma_backlog", "Commands that wait for a commit", lambda: runtime.committer.backlog)
        read("retoma_cached_runs", "Runs held in memory", lambda: len(runtime.cache))
        read("retoma_workers", "Live workers, on any server", lambda: len(membership.workers))
        runtime.tasks.every(_READ_HEARTBEATS * runtime.config.heartbeat, self._read)

    async def _read(self) -> None:
        runtime = self._runtime
        store, membership, metrics = runtime.store, runtime.membership, runtime.metrics
        now = runtime.clock.now()
        metrics.oldest_transaction.set(await store.stats.oldest_transaction())
        for code, kind in _KINDS.items():
            backlogs = await store.stats.backlogs(lanes.prefix(code), _MOST_LANES, _MOST_ITEMS)
            metrics.queued.labels(kind).set(sum(backlog.waiting for backlog in backlogs))
            oldest = min((backlog.oldest for backlog in backlogs), default=now)
            metrics.oldest_queued.labels(kind).set(max(0.0, now - oldest))
        workflows: dict[str, set[str]] = {}
        for worker in membership.workers.values():
            names = workflows.setdefault(worker.namespace, set())
            names.update(definition.name for definition in worker.info.workflows)
        metrics.blocked.set(
            sum([len(await store.runs.blocked(*each)) for each in workflows.items()])
        )
