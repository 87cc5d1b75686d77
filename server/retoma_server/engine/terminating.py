"""Terminates a run and every attached run below it.

A run passes a termination on only to the children that it still waits for. Those that it has
cancelled or left behind may be cleaning up, so the tree is also walked by its parent links.
"""

import asyncio

from retoma._shared.errors import RunNotFound
from retoma.v1.history_pb2 import Failure
from retoma.v1.run_service_pb2 import ListRequest
from retoma.v1.storage_pb2 import RunState
from retoma_server.core.cancel import Cancel
from retoma_server.core.run import Wanted
from retoma_server.core.starting import Create
from retoma_server.engine.runtime import Runtime
from retoma_server.store.keys import LAST_KEY

_PAGE = 500


async def terminate_tree(runtime: Runtime, namespace: str, root: bytes, why: Failure) -> None:
    """Terminate a run and its attached descendants, and wait for that. It is safe to repeat."""
    await runtime.apply(root, Cancel(why))
    # Each has ended by the time its children are listed, so it can start no more.
    parents = [root]
    while parents:
        batch, parents = parents[:_PAGE], parents[_PAGE:]
        for parent in await _with_children_stored(runtime, batch):
            parents += await _terminate_children(runtime, namespace, parent, why)


async def _with_children_stored(runtime: Runtime, keys: list[bytes]) -> list[bytes]:
    """Store the children whose start is still in an outbox, and return the possible parents."""
    parents = []
    loaded = await runtime.store.runs.load({key: Wanted() for key in keys}, 0.0)
    for key, rows in loaded.items():
        for _, message in rows.messages():
            if message.HasField("start"):
                create = Create(message.start.start, inherited=message.start.state)
                await runtime.apply(message.target, create, size=message.ByteSize())
        if _may_have_children(RunState.FromString(rows.header)):
            parents.append(key)
    return parents


async def _terminate_children(
    runtime: Runtime, namespace: str, parent: bytes, why: Failure
) -> list[bytes]:
    """Terminate a run's attached children, and return those that may have their own."""
    below: list[bytes] = []
    before = LAST_KEY
    while True:
        page = await runtime.store.runs.search(namespace, ListRequest(), parent, before, _PAGE)
        attached = [row for row in page if row.state.depth]  # a detached child is a new root
        unended = [row.key for row in attached if not row.state.closed_at]
        ends = [runtime.apply(key, Cancel(why)) for key in unended]
        for result in await asyncio.gather(*ends, return_exceptions=True):
            if isinstance(result, BaseException) and not isinstance(result, RunNotFound):
                raise result
        below += unended
        below += [it.key for it in attached if it.state.closed_at and _may_have_children(it.state)]
        if len(page) < _PAGE:
            return below
        before = page[-1].key


def _may_have_children(ended: RunState) -> bool:
    """Return whether an ended run has sent any message besides its outcome for its parent.

    Starting a child takes a message, so a run that has sent none has no children.
    """
    return ended.message_count > bool(ended.parent)
