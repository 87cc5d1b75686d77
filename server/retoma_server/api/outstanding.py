"""Reads what a run has been given, or has asked for, that is not in its history yet."""

from retoma.v1.history_pb2 import Arguments, Event
from retoma.v1.run_service_pb2 import HistoryPage
from retoma.v1.storage_pb2 import ITEM_KIND_ACTIVITY, Item, RunState
from retoma_server.core.run import Wanted
from retoma_server.store.base import RunStore

# Large inputs are read one by one, until the page has this many bytes of them.
_ROOM = 32 * 1024 * 1024
_MOST_LARGE_INPUTS = 200


async def add_outstanding(runs: RunStore, key: bytes, generation: int, page: HistoryPage) -> None:
    """Add the head of a run's inbox, and the arguments of its pending activities, to a page."""
    rows = (await runs.load({key: Wanted(whole=True)}, 0.0)).get(key)
    if rows is None or RunState.FromString(rows.header).generation != generation:
        return
    page.inbox.extend(Event.FromString(rows.inbox[number]) for number in sorted(rows.inbox))
    items = map(Item.FromString, rows.items.values())
    steps = sorted(item.step for item in items if item.kind == ITEM_KIND_ACTIVITY)
    room, loads = _ROOM, _MOST_LARGE_INPUTS
    for step in steps:
        if (body := rows.inputs.get(step)) is None and loads:
            loads -= 1
            more = (await runs.load({key: Wanted(steps={step})}, 0.0)).get(key)
            body = None if more is None else more.inputs.get(step)
        if body is not None:
            page.arguments[step].CopyFrom(Arguments.FromString(body))
            if (room := room - len(body)) < 0:
                return
