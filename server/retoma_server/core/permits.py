"""Chooses which waiting attempts get a permit, under limits that hold across all workers.

An attempt with limits waits in a permit lane for its own set of keys, so a busy key holds up no
other. A concurrency permit counts while its item keeps the claim that it had in that lane, so
whatever ends the attempt, its worker's death included, frees the slot.
"""

import json
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from math import inf
from typing import NamedTuple

from retoma.v1.history_pb2 import Limit
from retoma.v1.storage_pb2 import Item
from retoma_server.core import lanes
from retoma_server.core.lanes import Lane

# A rate's permit outlasts its window a little, since the attempt starts a little after the grant.
_START_ALLOWANCE = 0.05


class Waiter(NamedTuple):
    """Names an attempt that waits for permits."""

    run: bytes
    item: Item


class Permit(NamedTuple):
    """Records one attempt's share of one concurrency or rate limit."""

    key: str
    run: bytes
    claim: int
    step: int
    cost: float
    # None for a concurrency slot.
    expires_at: float | None


class Usage(NamedTuple):
    """Says how much of a limit is in use."""

    used: float = 0.0
    # When the first of a rate's permits expires.
    frees_at: float | None = None


@dataclass(slots=True)
class Grants:
    """Holds the permits that `choose` gave out, and the waiters that may now start."""

    permits: list[Permit] = field(default_factory=list)
    admitted: list[Waiter] = field(default_factory=list)
    # When a rate that holds somebody up next has more room.
    next_due: float = inf


def key_of(namespace: str, limit: Limit) -> str:
    named = json.dumps([namespace, limit.name, limit.key, bool(limit.per)])
    return blake2b(named.encode(), digest_size=12).hexdigest()


def keys_of(item: Item) -> list[str]:
    namespace = Lane.parse(item.home).namespace
    return [key_of(namespace, limit) for limit in item.options.limits]


def permit_lane_of(item: Item) -> str:
    keys = blake2b("".join(keys_of(item)).encode(), digest_size=12).hexdigest()
    return lanes.of_permits(item.home, keys)


def choose(
    waiters: Sequence[Waiter],
    room: Mapping[str, int],
    usage: Mapping[str, Usage],
    granted: Container[tuple[str, bytes, int]],
    now: float,
) -> Grants:
    """Grant permits to the waiters that their limits allow, oldest first.

    `granted` has the permits given earlier, and `room` the free slots of each lane.
    """
    grants, used, room = Grants(), dict(usage), dict(room)
    # Nobody passes an older waiter on the key that it lacks, or cheap calls would starve dear ones.
    closed: set[str] = set()
    for waiter in sorted(waiters, key=lambda each: (each.item.since, each.run, each.item.step)):
        run, item = waiter
        if room.get(item.home, 0) <= 0:
            continue
        needed = {
            key: limit
            for key, limit in zip(keys_of(item), item.options.limits, strict=True)
            if (key, run, item.claim) not in granted
        }
        full = {
            key
            for key, limit in needed.items()
            if key in closed or (key in used and used[key].used + limit.cost > limit.limit)
        }
        if full:
            closed |= full
            grants.next_due = min(grants.next_due, *(used[key].frees_at or inf for key in full))
            continue
        for key, limit in needed.items():
            ends = now + limit.per + min(_START_ALLOWANCE, limit.per / 10) if limit.per else None
            before = used.get(key, Usage())
            used[key] = Usage(before.used + limit.cost, before.frees_at or ends)
            grants.permits.append(Permit(key, run, item.claim, item.step, limit.cost, ends))
        room[item.home] -= 1
        grants.admitted.append(waiter)
    return grants
