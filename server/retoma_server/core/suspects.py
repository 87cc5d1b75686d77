"""Finds the turn or step that kills its workers, at no cost to the work that dies with it.

All that a worker held when it died is suspect. One death proves little, so suspects first go on
together, as any work does. From the second death on, each is tried in a smaller group than the last
time, and in the end alone. Only a suspect that dies alone is held to be the cause.
"""

from dataclasses import dataclass
from math import ceil

from retoma.v1.storage_pb2 import ITEM_KIND_TURN, Item, RunState, Suspicion

# A worker that is to try a suspect alone gets no other work, and this long to finish what it has.
QUIET_SECONDS = 5.0

# Each death splits a group into this many. Turns are over so soon that more groups cost little.
_STEP_PARTS = 4
_TURN_PARTS = 32
# On a worker that is never idle, this many deaths are taken for proof.
_MOST_DEATHS_ALONE = 10


@dataclass(frozen=True, slots=True)
class Death:
    """Describes how a worker stood when its lease ran out."""

    # The latest time at which it may have been alive.
    at: float
    # How many turns and attempts it held, and how many of those it was given in its last moments.
    held: int
    recent: int
    # The version of its code.
    code: str


def accuse(suspicion: Suspicion, item: Item, death: Death) -> bool:
    """Record that a worker died with `item` in hand. Returns whether that item was the cause."""
    if item.since > death.at:  # a dead worker is given work until its lease runs out
        return False
    was_alone = suspicion.group == 1
    suspicion.deaths += 1
    suspicion.deaths_alone += was_alone
    suspicion.seconds = 2 * (death.at - item.since) + 1
    if suspicion.deaths > 1:
        parts = _TURN_PARTS if item.kind == ITEM_KIND_TURN else _STEP_PARTS
        suspicion.group = ceil(min(suspicion.group or death.held, death.held) / parts)
    needed = 1 if death.held == 1 else 2 if death.recent == 1 else _MOST_DEATHS_ALONE
    return was_alone and suspicion.deaths_alone >= needed


def is_suspect(state: RunState) -> bool:
    """Return whether several workers have died while they ran this run's code."""
    return state.suspicion.group > 0
