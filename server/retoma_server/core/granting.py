"""Chooses which of the attempts that wait at a limit go next.

An attempt waits at one key at a time, so a busy key holds up no other. One with several limits has
its turn at each key where others wait, and starts once all of them have room.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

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


@dataclass(slots=True)
class Choice:
    """Says what becomes of the first attempts that wait at one key."""

    # Each that leaves, with the key at which it must wait next. With none, it takes its permits.
    leaving: list[tuple[Waiter, str]] = field(default_factory=list)
    # The next one lacks room. Nobody passes it, or cheap calls would starve dear ones.
    full: bool = False


def choose(namespace: str, key: str, waiters: Iterable[Waiter], usage: dict[str, Usage]) -> Choice:
    """Let waiters through in the order given, and add what they take to `usage`."""
    choice = Choice()
    for waiter in waiters:
        limits = {key_of(namespace, limit): limit for limit in waiter.item.options.limits}
        used = {each: usage.get(each, Usage()) for each in limits}
        lacking = [k for k, it in limits.items() if used[k].used + it.cost > it.limit * ROUNDING]
        if key in lacking:
            choice.full = True
            break
        lacking += [
            k for k in limits if k != key and used[k].closed and k not in waiter.item.cleared
        ]
        choice.leaving.append((waiter, lacking[0] if lacking else ""))
        if not lacking:
            usage.update({k: it._replace(used=it.used + limits[k].cost) for k, it in used.items()})
    return choice
