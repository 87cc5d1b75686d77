"""Defines what the commit loop tells the rest of the server."""

from typing import Protocol

from retoma.v1.storage_pb2 import Message
from retoma.v1.worker_service_pb2 import Activation
from retoma_server.core.decision import Decision
from retoma_server.core.run import Changes, Run
from retoma_server.engine.jobs import Job


class CommitListener(Protocol):
    """Carries out what follows from the commit loop's work. `Effects` is the implementation."""

    def changed(self, run: Run, changes: Changes) -> None:
        """Act on a run's changes, which are committed."""

    def decided(self, job: Job, decision: Decision) -> None:
        """Send workers the messages of a decision that is committed."""

    def send_ahead(self, worker: str, activation: Activation) -> bool:
        """Send a speculative turn. Returns False if the worker does not poll this server."""

    def undone(self, decision: Decision) -> None:
        """Free the room that a decision took, since it did not commit, or may not have."""

    def found(self, key: bytes, messages: list[tuple[int, Message]]) -> None:
        """Take a loaded run's undelivered messages, which must go before any that it sends now."""

    def limits_changed(self, refused: set[str]) -> None:
        """Note a commit that woke a limit, or that the limits with these keys refused in part."""

    def committed(self, decisions: int, seconds: float, conflicts: int, age: float) -> None:
        """Note a commit. `age` is that of its oldest decision, which may have waited a while."""
