"""Finds the execution that a call names, whose id a restart may have taken over since."""

from contextlib import suppress

from retoma._shared.errors import RunNotFound
from retoma.v1.run_service_pb2 import RunRequest, StreamRequest
from retoma_server.engine.engine import Engine
from retoma_server.store.base import Found

# Stands for the execution that had an id before any restart.
FIRST = "first"


async def key_of(
    engine: Engine, namespace: str, request: RunRequest | StreamRequest, latest: Found
) -> bytes:
    """Return the key of the request's `execution`, or of the id's latest if it names none."""
    run_id, execution = request.id, request.execution
    if execution in ("", latest.key.hex()):
        return latest.key
    key = await _first(engine, latest.key) if execution == FIRST else b""
    with suppress(ValueError):
        key = bytes.fromhex(execution)
    listed = await engine.store.runs.get(key)
    if listed is None and request.follow_reuse:
        successor = await engine.store.runs.get(latest.key)
        if successor is not None and not successor.state.predecessor:
            return latest.key
    if listed is None or (listed.state.namespace, listed.state.id) != (namespace, run_id):
        raise RunNotFound(
            f"run {run_id!r} has no execution {execution!r:.60}, or that has been deleted: "
            "ask by the id alone for its latest"
        )
    return key


async def predecessor_of(engine: Engine, key: bytes) -> bytes:
    """Return the key of the execution whose id this one took over, or nothing."""
    run = engine.cache.get(key) or await engine.store.runs.get(key)
    return b"" if run is None else run.state.predecessor


async def workflows_of(engine: Engine, latest: Found) -> set[str]:
    """Return the workflows of all the executions that an id has had."""
    workflows, key = {latest.workflow}, await predecessor_of(engine, latest.key)
    while key and (listed := await engine.store.runs.get(key)) is not None:
        workflows.add(listed.state.workflow)
        key = listed.state.predecessor
    return workflows


async def _first(engine: Engine, key: bytes) -> bytes:
    while earlier := await predecessor_of(engine, key):
        key = earlier
    return key
