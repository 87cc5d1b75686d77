"""Chooses which of the attempts that wait at a limit go next.

An attempt waits at one key at a time, so a busy key holds up no other. One with several limits has
its turn at each key where others wait, and starts once all of them have room.

Two busy keys may never have room at the same moment. So an attempt that has had its turn at both
*reserves* its permit at one while it waits at the other. Keys are reserved in one order, so no two
attempts wait for each other. One attempt at a time reserves a key, so the rest of it stays in use.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from retoma.v1.history_pb2 import Limit
from retoma.v1.storage_pb2 import Item
from retoma_server.core.permits import ROUNDING, key_of


class Waiter(NamedTuple):
    """Names an attempt that waits for permits."""

    run: bytes
    item: Item


class Usage(NamedTuple):
    """Says how much of a limit is in use."""

    used: float = 0.0
    # When the first of a rate's permits expires.
    frees_at: float | None = None
    # Attempts wait for room under it, and new ones may not pass them.
    closed: bool = False
    # An attempt keeps a permit of it while it waits at another key.
    reserved: bool = False
    # Some of what is used has only been chosen, and is not yet committed.
    promised: bool = False


class Move(NamedTuple):
    """Says where a waiter goes after its turn. With no next key, it takes its permits."""

    waiter: Waiter
    next_key: str = ""
    reserved_keys: tuple[str, ...] = ()


@dataclass(slots=True)
class Choice:
    """Says what becomes of the first attempts that wait at one key."""

    leaving: list[Move] = field(default_factory=list)
    # The next one lacks room. Nobody passes it, or cheap calls would starve dear ones.
    full: bool = False


def choose(namespace: str, key: str, waiters: Iterable[Waiter], usage: dict[str, Usage]) -> Choice:
    """Let waiters through in the order given, and add what they take to `usage`."""
    choice = Choice()
    for waiter in waiters:
        item = waiter.item
        limits = {key_of(namespace, limit): limit for limit in item.options.limits}
        used = {k: usage.get(k, Usage()) for k in limits if k not in item.reserved_keys}
        lacking = [
            k for k, it in used.items() if it.used + limits[k].cost > limits[k].limit * ROUNDING
        ]
        if key in lacking:
            choice.full = True
            break
        lacking += [k for k, it in used.items() if k != key and it.closed and k not in item.cleared]
        move = _divert(waiter, key, limits, lacking, used[key]) if lacking else Move(waiter)
        choice.leaving.append(move)
        for each in used.keys() & move.reserved_keys if lacking else used:
            total, reserved = used[each].used + limits[each].cost, used[each].reserved
            usage[each] = used[each]._replace(
                used=total, reserved=reserved or bool(lacking), promised=True
            )
    return choice


def _divert(
    waiter: Waiter, key: str, limits: Mapping[str, Limit], lacking: list[str], usage: Usage
) -> Move:
    """Send a waiter whose own key has room on to one that has none."""
    item = waiter.item
    # A slow key is reserved while a quick one is awaited, and never the other way round.
    order = sorted(limits, key=lambda k: (-limits[k].per, not limits[k].key, k))
    next_key = min(lacking, key=lambda k: (k in item.cleared, order.index(k)))
    kept = set(item.reserved_keys)
    if next_key in item.cleared and not usage.reserved:
        kept.add(key)
    return Move(waiter, next_key, tuple(k for k in order[: order.index(next_key)] if k in kept))
