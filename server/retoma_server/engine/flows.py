"""Finds the flows in which work waits, with bounded effort however many there are."""

from collections.abc import Sequence

from retoma_server.core import lanes
from retoma_server.core.fairness import RANKS, Rota
from retoma_server.store.stats import LaneSpan, StatsStore

_FEW_FLOWS = 64
_MOST_STEMS = 200


async def find_flows(
    store: StatsStore, rota: Rota, prefixes: Sequence[str]
) -> dict[str, list[str]]:
    """List the lanes with each prefix that hold work: all, or those whose turn comes next."""
    found: dict[str, list[str]] = {prefix: [] for prefix in prefixes}
    spans = [
        LaneSpan(prefix, prefix[:-1] + chr(ord(prefix[-1]) + 1), _FEW_FLOWS) for prefix in found
    ]
    for number, lane in await store.lanes_in(spans):
        found[prefixes[number]].append(lane)
    for prefix, names in found.items():
        if len(names) == _FEW_FLOWS:
            stems = [backlog.lane for backlog in await store.backlogs(prefix, _MOST_STEMS, 1)]
            spans = [span for stem in stems for span in _next_in_turn(rota, stem)]
            listed = (lane for _, lane in await store.lanes_in(spans))
            names[:] = dict.fromkeys(lane for lane in listed if lane.startswith(prefix))
    return found


def _next_in_turn(rota: Rota, stem: str) -> list[LaneSpan]:
    spans = [LaneSpan(stem, lanes.flows_of(stem), 1)]
    for rank in RANKS:
        shared, below = lanes.in_flow(stem, rank), rota.next_below(stem, rank)
        spans += [
            LaneSpan(shared, shared + "!", 1),
            LaneSpan(shared + "!", below, _FEW_FLOWS),
            LaneSpan(below, shared + "~", _FEW_FLOWS),
        ]
    return spans
