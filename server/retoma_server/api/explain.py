"""Says in one sentence what a run is waiting for, or why it is blocked or has ended."""

import shlex
from collections.abc import Sequence

from retoma._shared.durations import describe
from retoma._shared.protocol import is_closed
from retoma.v1 import history_pb2 as history
from retoma.v1 import storage_pb2 as stored
from retoma_server.api.checks import suggestion
from retoma_server.core import budgets, lanes
from retoma_server.core.lanes import Lane, LaneKind
from retoma_server.core.run import TURN
from retoma_server.engine.catalog import ACTIVITY, WORKFLOW
from retoma_server.engine.engine import Engine

_MOST_NAMED = 3


def explain(
    engine: Engine, state: stored.RunState, items: Sequence[stored.Item], failure: history.Failure
) -> str:
    now = engine.clock.now()
    if is_closed(state.status):
        took = describe(max(0.0, state.closed_at - state.created_at))
        if state.status == history.STATUS_COMPLETED:
            return f"Completed after {took}."
        if state.status == history.STATUS_FAILED:
            return f"Failed after {took} with {failure.type}: {failure.message}"
        return f"Stopped after {took}: {failure.message}."
    if state.status == history.STATUS_BLOCKED:
        return f"Blocked: {state.blocked.message}"
    stopping = f"Stopping, because {state.cancel.message}. " if state.cancel_stage else ""
    if why := first_unserved(engine, items):
        return stopping + why
    asked = [item for item in items if item.kind == stored.ITEM_KIND_WAITS]
    timeouts = {wait.until for item in asked for wait in item.waits}
    named = [
        item
        for item in items
        if not (item.kind == stored.ITEM_KIND_TIMER and (item.name or item.due in timeouts))
    ]
    if not (listed := waits_in_words(named, now, unread=state.item_count - len(items))):
        message = "a signal or an update" if state.updates else "a signal"
        return stopping + f"Waiting for {message}, or for a condition that only one can make true."
    return f"{stopping}Waiting for {listed}."


def waits_in_words(items: Sequence[stored.Item], now: float, *, unread: int = 0) -> str:
    """Name what the first items wait for, and count the rest with those that were not read."""
    phrases = [phrase for item in items for phrase in _phrases(item, now)]
    if len(phrases) > _MOST_NAMED:
        phrases[_MOST_NAMED:] = [f"{len(phrases) - _MOST_NAMED + unread:,} more"]
    return ", ".join(phrases[:-1]) + " and " * (len(phrases) > 1) + "".join(phrases[-1:])


def first_unserved(engine: Engine, items: Sequence[stored.Item]) -> str:
    """Explain the first of the items that no live worker serves, if there is one."""
    for item in items:
        if (
            (item.step == TURN or item.home)
            and item.lane
            and (why := unserved(engine, item.home or lanes.home_of(item.lane)))
        ):
            return why
    return ""


def _phrases(item: stored.Item, now: float) -> list[str]:
    def left(until: float) -> str:
        return f" ({describe(max(0.0, until - now))} left)" if until else ""

    match item.kind:
        case _ if lanes.kind_of(item.lane) is LaneKind.SUSPECT:
            what = item.name or "its code"
            return [f"a worker to try {what} apart from other work, as workers have died with it"]
        case stored.ITEM_KIND_TURN:
            return [
                f"its delayed start{left(item.due)}" if item.due else "a worker to run its code"
            ]
        case stored.ITEM_KIND_WAITS:
            return [f"signal {wait.signal!r}{left(wait.until)}" for wait in item.waits]
        case stored.ITEM_KIND_UPDATE if item.stage == stored.UPDATE_STAGE_QUEUED:
            return [f"a free handler for update {item.name!r}{left(item.due)}"]
        case stored.ITEM_KIND_TIMER:
            return [f"a timer{left(item.due)}"]
        case stored.ITEM_KIND_HOOK if item.asks_for:
            return [f"an approver to grant more of a budget (hook {item.options.token!r})"]
        case stored.ITEM_KIND_HOOK:
            return [f"an answer to hook {item.options.token!r}{left(item.due)}"]
        case stored.ITEM_KIND_WAIT_EVENT:
            return [f"event {item.name!r}{left(item.due)}"]
        case stored.ITEM_KIND_CHILD:
            return [f"child {item.run_id!r}"]
        case stored.ITEM_KIND_SEND:
            return [f"a message to reach run {item.run_id!r}"]
        case stored.ITEM_KIND_ACTIVITY | stored.ITEM_KIND_INLINE:
            if item.worker:
                return [f"attempt {item.attempt} of {item.name} to finish"]
            if budgets.is_waiting(item):
                return [f"room for {item.name} under its budget"]
            if lanes.kind_of(item.lane) is LaneKind.PERMIT:
                names = " and ".join(repr(limit.name) for limit in item.options.limits)
                return [f"room for {item.name} under the limit {names}"]
            if item.lane:
                return [f"a free worker for {item.name}"]
            after = item.last_failure.type and f" after {item.last_failure.type}"
            return [f"attempt {item.attempt + 1} of {item.name}{after}{left(item.due)}"]
    return []


def unserved(engine: Engine, lane: str) -> str:
    """Explain that no live worker serves a lane, with a remedy. The text is empty if one does."""
    workers = engine.membership.workers.values()
    if lanes.kind_of(lane) not in lanes.WORK or any(lane in worker.lanes for worker in workers):
        return ""
    code, namespace, queue, name, build = Lane.parse(lane)
    kind = ACTIVITY if code == LaneKind.ACTIVITY else WORKFLOW
    sentence = f"Nobody is polling for {kind} {name!r} on queue {queue!r}"
    if build:
        return (
            f"{sentence} with build {build!r}, to which the run is pinned. Start that build with "
            f"`retoma worker APP --build {shlex.quote(build)} --retiring`."
        )
    known = engine.catalog.get(namespace, kind, name)
    if known is None:
        near = suggestion(name, engine.catalog.names(namespace, kind))
        return (
            f"{sentence}, and no worker has ever had it.{near} Add it to an app, and start that "
            "with `retoma worker APP`. If the name is a mistake, cancel the runs that wait for it."
        )
    if known.queue != queue:
        return (
            f"{sentence}. Workers have it on queue {known.queue!r}. Start a worker that has it on "
            f"queue {queue!r}, or cancel the runs that wait for it and start them anew."
        )
    return f"{sentence}. Start a worker that has it: `retoma worker APP`."
