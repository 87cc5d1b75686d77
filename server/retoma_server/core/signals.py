"""Accepting a signal."""

from dataclasses import dataclass

from retoma._errors import LimitExceeded, PermissionDenied, RunClosed
from retoma.v1.history_pb2 import KIND_SIGNAL, Event, Payload, Status
from retoma_server.core.decision import Command, Decision
from retoma_server.core.run import WAITS, Wanted


@dataclass(slots=True)
class Send(Command[None]):
    name: str
    payload: Payload
    # A signal whose receipt the run holds is a repeat, and is dropped even if the run has ended.
    receipt: str = ""
    actor: str = ""
    not_before: float = 0.0
    # The sender may answer a question, but not leave an answer for a later one.
    only_if_awaited: bool = False

    def wants(self) -> Wanted:
        return Wanted(receipts={self.receipt} if self.receipt else set())

    def apply(self, decision: Decision) -> None:
        run, state, limits = decision.run, decision.state, decision.world.limits
        if self.receipt and run.has_seen(self.receipt):
            return
        if run.closed:
            status = Status.Name(state.status).removeprefix("STATUS_").lower()
            raise RunClosed(f"run {state.id!r} has ended ({status}) and takes no more signals")
        if self.only_if_awaited and not _is_awaited(decision, self.name):
            raise PermissionDenied(
                f"run {state.id!r} is not waiting for signal {self.name!r}, and an approver may "
                "send no other: `retoma approvals` lists what can be answered"
            )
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


def _is_awaited(decision: Decision, name: str) -> bool:
    """Waits stay stored until the next turn, also those that are answered or have timed out."""
    run = decision.run
    if (item := run.item(WAITS)) is None:
        return False
    asked = sum(wait.signal == name and not 0 < wait.until <= decision.now for wait in item.waits)
    return asked > sum(e.kind == KIND_SIGNAL and e.name == name for e in run.inbox.values())
