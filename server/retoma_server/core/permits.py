"""Records the permits that a decision takes and frees, under limits that hold across all workers.

Theory of operation. An attempt takes its permits in the commit that gives it to a worker. The store
locks the limits' keys, and refuses the run's commit if one has no room or has attempts waiting. The
decision is then made again, and the attempt waits in the lanes of that key. A commit that frees a
permit wakes its key, and `granting` chooses who goes next.

A permit counts while its item keeps the claim that it was taken under, so whatever ends the
attempt, its worker's death included, frees it. A rate's permit counts instead until a window after
the latest time at which its attempt may start.
"""

import json
from collections import defaultdict
from collections.abc import Collection
from functools import lru_cache
from hashlib import blake2b
from math import inf
from typing import NamedTuple

from retoma.v1.history_pb2 import Limit
from retoma.v1.storage_pb2 import Item

# Costs are floats, and ten tenths must fit a limit of one. `commit_limited` allows more than this,
# so that it never refuses what was found to fit here.
ROUNDING = 1 + 1e-10
# An attempt under a rate must start within this share of the window, and within these bounds.
_START_SHARE = 0.05
_SHORTEST_START = 0.02
_LONGEST_START = 1.0
# Each time that it misses that, it gets four times as long, up to this.
_LATEST_START = 60.0


class Permit(NamedTuple):
    """Asks for one attempt's share of one limit. It is the SQL type `new_permit`."""

    run: bytes
    key: str
    step: int
    claim: int
    cost: float
    # None while it counts for as long as its claim lasts.
    expires_at: float | None
    # Its cost, less what the same run frees in the same commit.
    extra: float
    most: float
    # It has had its turn, so those who wait at the limit do not hold it up.
    may_pass: bool


class PermitChanges:
    """Collects what the next commit of one run does to limits."""

    __slots__ = ("_added", "_freed", "_namespace", "_run", "permits", "touched")

    def __init__(self, run: bytes, namespace: str) -> None:
        self._run, self._namespace = run, namespace
        self.permits: list[Permit] = []
        # The keys to wake, each with whether an attempt has begun to wait at it.
        self.touched: dict[str, bool] = {}
        self._freed: dict[str, float] = defaultdict(float)
        self._added: dict[str, float] = defaultdict(float)

    def is_over(self, key: str, limit: Limit) -> bool:
        """Return whether this run's own new permits leave no room for another."""
        return self._added[key] + limit.cost > limit.limit * ROUNDING

    def take(self, item: Item, now: float, *, may_pass: bool) -> None:
        """Take permits under the item's claim. Without a worker, it keeps them while it waits."""
        limits, kept = item.options.limits[:], self._kept(item)
        item.permitted, item.start_by = not item.worker, 0
        item.ClearField("reserved_keys")
        if item.worker and (windows := [limit.per for limit in limits if limit.per]):
            allowed = min(max(min(windows) * _START_SHARE, _SHORTEST_START), _LONGEST_START)
            item.start_by = now + min(allowed * 4 ** min(item.missed_starts, 8), _LATEST_START)
        for limit in limits:
            key, cost = key_of(self._namespace, limit), limit.cost
            prepaid = key in kept
            ends = item.start_by + limit.per if limit.per and item.worker else None
            credit = cost if prepaid else min(cost, self._freed[key])
            if not prepaid:
                self._freed[key] -= credit
                self._added[key] += cost
            elif limit.per:
                self.touched.setdefault(key, False)  # only now is it known when this one expires
            most, owner = inf if prepaid else limit.limit, (self._run, key, item.step, item.claim)
            self.permits.append(
                Permit(*owner, cost, ends, cost - credit, most, may_pass or prepaid)
            )

    def reserve(self, item: Item, keys: Collection[str]) -> None:
        """Keep just these keys' permits under the item's new claim, while it waits at another."""
        for limit in item.options.limits[:]:
            key = key_of(self._namespace, limit)
            had = key in item.reserved_keys
            if key in keys:
                extra, most = (0, inf) if had else (limit.cost, limit.limit)
                self._added[key] += extra
                owner = self._run, key, item.step, item.claim
                self.permits.append(Permit(*owner, limit.cost, None, extra, most, True))
            elif had:
                self.touched.setdefault(key, False)
        item.reserved_keys[:] = keys

    def _kept(self, item: Item) -> Collection[str]:
        if item.permitted:
            return [key_of(self._namespace, limit) for limit in item.options.limits]
        return item.reserved_keys[:]

    def release(self, item: Item) -> None:
        """Note that the item's attempt, or its wait for one, is over."""
        for limit in item.options.limits[:]:
            if item.lane or (item.worker and not limit.per):
                key = key_of(self._namespace, limit)
                self.touched.setdefault(key, False)
                if item.worker or item.permitted:
                    self._freed[key] += limit.cost
        item.permitted = False
        item.ClearField("reserved_keys")

    def refund(self, item: Item) -> None:
        """Void the rates' permits of an attempt that never started."""
        for limit in item.options.limits[:]:
            if limit.per:
                key = key_of(self._namespace, limit)
                self.touched.setdefault(key, False)
                self.permits.append(
                    Permit(self._run, key, item.step, item.claim, 0, 0, 0, inf, True)
                )


def is_limited(item: Item) -> bool:
    return item.HasField("options") and bool(item.options.limits)


def key_of(namespace: str, limit: Limit) -> str:
    return _key(namespace, limit.name, limit.key, bool(limit.per))


@lru_cache(maxsize=4096)
def _key(*parts: str | bool) -> str:
    return blake2b(json.dumps(parts).encode(), digest_size=12).hexdigest()
