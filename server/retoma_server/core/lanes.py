"""Lanes: the keys under which items wait to be found.

Work waits in a lane of its own name, so a workflow that no worker knows holds up no other.
"""

from retoma.v1.storage_pb2 import RunState
from retoma.v1.worker_service_pb2 import WorkerInfo

# No name may hold a control character.
SEPARATOR = "\x1f"

TURN = "w"
INLINE = "s"
ACTIVITY = "a"
# Attempts that wait for their limits, and waits for events.
GATE = "g"
EVENT = "e"
# Work that must be tried apart, because workers have died with it in hand.
SUSPECT = "p"


def lane(kind: str, namespace: str, queue: str, name: str, build: str = "") -> str:
    return f"{kind}\x1f{namespace}\x1f{queue}\x1f{name}\x1f{build}"


def of_code(kind: str, state: RunState) -> str:
    """The lane of work that needs the run's workflow code."""
    return lane(kind, state.namespace, state.queue, state.workflow, state.build)


def of_suspects(home: str) -> str:
    """The lane of the suspects that would otherwise wait in `home`."""
    return f"{SUSPECT}{SEPARATOR}{home}"


def home_of(lane: str) -> str:
    """The lane that a worker must serve to take work from this one."""
    return lane.removeprefix(of_suspects(""))


def asking(namespace: str) -> str:
    """The lane of everything that waits for a person."""
    return f"?\x1f{namespace}"


def served_by(namespace: str, worker: WorkerInfo) -> frozenset[str]:
    offered = [(kind, workflow) for workflow in worker.workflows for kind in (TURN, INLINE)]
    offered += [(ACTIVITY, activity) for activity in worker.activities]
    return frozenset(
        lane(kind, namespace, definition.queue, definition.name, build)
        for kind, definition in offered
        for build in ({worker.build} if worker.retiring else {"", worker.build})
    )
