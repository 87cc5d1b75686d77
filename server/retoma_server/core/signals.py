"""Accepting a signal."""

from dataclasses import dataclass

from retoma._errors import LimitExceeded, RunClosed
from retoma.v1.history_pb2 import KIND_SIGNAL, Event, Payload, Status
from retoma_server.core.decision import Command, Decision
from retoma_server.core.run import Wanted


@dataclass(slots=True)
class Send(Command[None]):
    name: str
    payload: Payload
    # A signal whose receipt the run holds is a repeat, and is dropped even if the run has ended.
    receipt: str = ""
    actor: str = ""
    not_before: float = 0.0

    def wants(self) -> Wanted:
        return Wanted(receipts={self.receipt} if self.receipt else set())

    def apply(self, decision: Decision) -> None:
        run, state, limits = decision.run, decision.state, decision.world.limits
        if self.receipt and run.has_seen(self.receipt):
            return
        if run.closed:
            status = Status.Name(state.status).removeprefix("STATUS_").lower()
            raise RunClosed(f"run {state.id!r} has ended ({status}) and takes no more signals")
        waiting = state.accepted - state.consumed
        if waiting >= limits.inbox_inputs or state.inbox_bytes >= limits.inbox_bytes:
            raise LimitExceeded(
                f"run {state.id!r} has {waiting:,} unread inputs of {state.inbox_bytes:,} bytes, "
                f"and the limits are {limits.inbox_inputs:,} and {limits.inbox_bytes:,}: "
                "check that a worker is running it"
            )
        if self.receipt:
            run.remember(self.receipt)
        decision.enqueue(
            Event(kind=KIND_SIGNAL, name=self.name, payload=self.payload, actor=self.actor)
        )
