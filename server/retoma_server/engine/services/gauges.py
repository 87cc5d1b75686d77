"""The gauges that take queries. They are read every few seconds, so that a scrape costs none."""

from retoma_server.core import lanes
from retoma_server.engine.membership import Directory
from retoma_server.engine.metrics import Metrics
from retoma_server.store.base import Store

_MOST_LANES = 100
_MOST_ITEMS = 10_000
_KINDS = {
    lanes.TURN: "turn",
    lanes.ACTIVITY: "activity",
    lanes.INLINE: "inline",
    lanes.GATE: "limited",
    lanes.SUSPECT: "suspect",
}


async def survey(store: Store, directory: Directory, metrics: Metrics, now: float) -> None:
    metrics.oldest_transaction.set(await store.survey.oldest_transaction())
    for code, kind in _KINDS.items():
        backlogs = await store.overview.backlogs(code + lanes.SEPARATOR, _MOST_LANES, _MOST_ITEMS)
        metrics.queued.labels(kind).set(sum(backlog.waiting for backlog in backlogs))
        oldest = min((backlog.oldest for backlog in backlogs), default=now)
        metrics.oldest_queued.labels(kind).set(max(0.0, now - oldest))
    workflows: dict[str, set[str]] = {}
    for worker in directory.workers.values():
        names = workflows.setdefault(worker.namespace, set())
        names.update(definition.name for definition in worker.info.workflows)
    metrics.blocked.set(sum([len(await store.runs.blocked(*each)) for each in workflows.items()]))
