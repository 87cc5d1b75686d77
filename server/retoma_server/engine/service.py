"""Defines the interface of all background work in a server."""

from enum import Enum, auto
from math import inf
from typing import Protocol

from retoma.v1.storage_pb2 import Hints
from retoma_server.core.run import Changes, Run


class Occasion(Enum):
    """Says why a service is asked to look at the store again."""

    # About once a second, in case a hint was lost or a commit's outcome is unknown.
    HEARTBEAT = auto()
    # Ten times a second, while other servers are at work and their hints cannot be heard.
    POLL_FALLBACK = auto()
    # `Membership` has just been read afresh.
    MEMBERSHIP = auto()
    # `retoma.testing` has moved the clock on.
    TIME_SKIPPED = auto()


class Service(Protocol):
    """Does background work that follows from what is stored. Subclasses override what they need.

    A service hears of this server's commits at once, and of other servers' through hints. Both
    only make it quick. It must also find its work in the store, because a hint can be lost and a
    server can die just after a commit.

    None of the plain methods may wait. To do I/O, make a trigger with `Tasks.when` and call that.
    """

    def start(self) -> None:
        """Begin the service's tasks. They are cancelled when the engine stops."""
        return

    def on_commit(self, run: Run, changes: Changes) -> None:
        """Act on changes that this server has just committed. Be quick: it is the hot path."""
        return

    def on_hint(self, hints: Hints) -> None:
        """Act on what another server says that it has committed."""
        return

    def rescan(self, occasion: Occasion) -> None:
        """Look in the store for work that neither a commit nor a hint has told of."""
        return

    async def next_due(self) -> float:
        """Return when it next has something to do, so that tests can skip to that time."""
        return inf
