"""Reads whole histories, and finds the earlier executions of an id."""

from retoma._shared.errors import InvalidArgument, RunNotFound
from retoma.v1.history_pb2 import Execution, Record
from retoma.v1.storage_pb2 import RunState
from retoma_server.store.base import RunStore

_PAGE = 1000


async def read_history(store: RunStore, key: bytes, start: int, end: int) -> list[Record]:
    records: list[Record] = []
    while (at := start + len(records)) < end:
        if not (page := await store.history(key, at, min(end, at + _PAGE))):
            raise RunNotFound("the run has been deleted")
        records += map(Record.FromString, page)
    return records


async def find_execution(store: RunStore, key: bytes, state: RunState, number: int) -> Execution:
    """Return where an execution of the run's id is stored. They count from 1."""
    if not 1 <= number <= state.earlier + 1:
        raise InvalidArgument(
            f"run {state.id!r} has no execution {number}: choose one from 1 to {state.earlier + 1}"
        )
    found = Execution(run=key, first_record=state.first_record, records=state.records)
    for back in range(state.earlier + 1 - number, -1, -1):
        if not (
            first := await store.history(found.run, found.first_record, found.first_record + 1)
        ):
            raise RunNotFound(f"execution {number} of run {state.id!r} has been deleted")
        if back:
            found = Record.FromString(first[0]).events[0].start.previous
    return found
