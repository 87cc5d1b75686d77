"""Deletes an ended run with the earlier executions of its id, and perhaps its descendants."""

from retoma._shared.errors import InvalidArgument, Unavailable
from retoma._shared.protocol import is_closed
from retoma.v1.run_service_pb2 import ListRequest
from retoma_server.core.run import Wanted
from retoma_server.engine.retrying import children_of
from retoma_server.engine.runtime import Runtime
from retoma_server.store.listing import Listed

_ROWS = 2000


async def delete_run(runtime: Runtime, root: Listed, *, tree: bool) -> None:
    """Delete nothing if one of the runs is open. The root goes last, so a repeat finds the rest."""
    runs = [root]
    for run in runs:
        state = run.state
        if not is_closed(state.status):
            below = "" if run is root else f", below {root.state.id!r},"
            raise InvalidArgument(
                f"run {state.id!r}{below} has not ended: cancel or terminate it, then delete it"
            )
        if state.predecessor and (earlier := await runtime.store.runs.get(state.predecessor)):
            runs.append(earlier)
        if tree and state.message_count:
            # A child whose start is still a message would be missed.
            loaded = (await runtime.store.runs.load({run.key: Wanted()}, 0.0)).get(run.key)
            if loaded is not None and loaded.outbox:
                raise _owes(run)
            runs += [
                it async for it in children_of(runtime, state.namespace, run.key, ListRequest())
            ]
    for run in reversed(runs):
        if not await runtime.store.retention.delete(run.key) and await runtime.store.runs.get(
            run.key
        ):
            raise _owes(run)
        runtime.cache.drop(run.key)


async def finish_deletions(runtime: Runtime) -> None:
    """Delete what deleted runs have left of their histories."""
    while await runtime.store.retention.trim_history(0.0, _ROWS) == _ROWS:
        pass


def _owes(run: Listed) -> Unavailable:
    return Unavailable(f"run {run.state.id!r} has messages to deliver first: try again shortly")
