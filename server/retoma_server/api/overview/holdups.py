"""Finds what keeps open runs from going on: blocks, work that nobody takes, and lost builds."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Sequence

from retoma.v1.history_pb2 import STATUS_BLOCKED, Empty
from retoma.v1.overview_pb2 import HoldupReport, LostBuild, StuckLane
from retoma_server.api.caller import Caller
from retoma_server.api.overview.faults import fault_groups
from retoma_server.api.queues import MOST_COUNTED, Backlogs, find_backlogs, lane_report, pollers_in
from retoma_server.core import lanes
from retoma_server.core.lanes import LaneKind
from retoma_server.engine.engine import Engine
from retoma_server.store.stats import Backlog

# So many runs are named as examples, and so many entries are listed of each kind.
NAMED_RUNS = 3
MOST_LISTED = 25
SLOW_AFTER = 300.0


class Holdups:
    """Serves the Holdups call."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def holdups(self, caller: Caller, _: Empty) -> HoldupReport:
        backlogs = await find_backlogs(self._engine, caller.namespace)
        return await find_holdups(self._engine, caller.namespace, backlogs)


async def find_holdups(engine: Engine, namespace: str, backlogs: Backlogs) -> HoldupReport:
    store, pollers = engine.store.overview, pollers_in(engine, namespace)
    unserved: dict[str, list[Backlog]] = defaultdict(list)
    slow: dict[str, list[Backlog]] = defaultdict(list)
    for backlog in backlogs.stems:
        home = lanes.home_of(backlog.lane)
        if not pollers[home]:
            unserved[home].append(backlog)
        elif not lanes.limit_of(backlog.lane) and backlog.oldest < engine.clock.now() - SLOW_AFTER:
            slow[home].append(backlog)
    live = [it.info.build for it in engine.membership.workers.values() if it.namespace == namespace]
    (blocked, has_more), pinned, unserved_lanes, slow_lanes = await asyncio.gather(
        fault_groups(store, namespace, [STATUS_BLOCKED], 0.0),
        store.pinned_except(namespace, live, MOST_COUNTED + 1, NAMED_RUNS),
        _stuck(engine, unserved, pollers),
        _stuck(engine, slow, pollers),
    )
    is_cut = {
        "blocked": has_more,
        "unserved": bool(backlogs.cut) or len(unserved) > MOST_LISTED,
        "slow": bool(backlogs.cut - {LaneKind.PERMIT}) or len(slow) > MOST_LISTED,
        "builds": len(pinned) > MOST_LISTED,
    }
    return HoldupReport(
        workers=len(live),
        blocked=blocked,
        unserved=unserved_lanes,
        slow=slow_lanes,
        builds=[
            LostBuild(
                name=name, runs=min(runs, MOST_COUNTED), more=runs > MOST_COUNTED, run_ids=ids
            )
            for name, runs, ids in pinned[:MOST_LISTED]
        ],
        incomplete=[name for name in is_cut if is_cut[name]],
    )


async def _stuck(
    engine: Engine, by_home: dict[str, list[Backlog]], pollers: Counter[str]
) -> list[StuckLane]:
    """Describe the lanes in which work has waited longest."""
    homes = sorted(by_home, key=lambda home: _oldest(by_home[home]).oldest)[:MOST_LISTED]
    stems = [_oldest(by_home[home]).lane for home in homes]
    waiting = await engine.store.overview.waiting_in(stems, NAMED_RUNS) if stems else {}
    return [
        StuckLane(
            lane=lane_report(engine, home, by_home[home], pollers[home]),
            run_ids=dict.fromkeys(run_id for run_id, _ in waiting.get(stem, ())),
        )
        for home, stem in zip(homes, stems, strict=True)
    ]


def _oldest(backlogs: Sequence[Backlog]) -> Backlog:
    return min(backlogs, key=lambda it: it.oldest)
