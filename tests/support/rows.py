"""Runs made by hand, for tests of a store without an engine."""

from itertools import count
from time import time

import pytest

from retoma.v1.history_pb2 import STATUS_RUNNING
from retoma.v1.storage_pb2 import RunState
from retoma_server.core.run import Run, Wanted
from retoma_server.store.keys import new_key

_versions = count(1)

# Pages are cut by the stored size, which encryption changes.
by_stored_size = pytest.mark.parametrize("store", ["memory", "postgres"], indirect=True)


def new_run(run_id="r", *, labels=None, **header):
    header = {
        "namespace": "default",
        "workflow": "w",
        "status": STATUS_RUNNING,
        "created_at": time(),
        **header,
    }
    run = Run(new_key(header["created_at"]), RunState(id=run_id, **header))
    run.labels = labels
    run.change()
    return run


async def commit(store, *runs):
    version = next(_versions)
    committed = await store.runs.commit(runs, version)
    for run in runs:
        if run.changes is not None and run.key not in committed.lost:
            run.committed(version)
    return committed


async def load(store, run, due_before=0.0, **wanted):
    """The run's stored rows, or None."""
    return (await store.runs.load({run.key: Wanted(**wanted)}, due_before)).get(run.key)


async def copy_of(store, run):
    """The run as another server would hold it."""
    return (await load(store, run, whole=True)).as_run(run.key, Wanted(), 0.0)
