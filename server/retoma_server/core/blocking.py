"""Runs that the code at hand cannot continue."""

from retoma.v1.history_pb2 import KIND_BLOCKED, STATUS_BLOCKED, STATUS_RUNNING, Event, Failure
from retoma.v1.storage_pb2 import ITEM_KIND_TURN, Item
from retoma_server.core import ending, placement
from retoma_server.core.decision import Decision

_MOST_UNFIT = 16


def block(decision: Decision, worker: str, why: Failure) -> None:
    state = decision.state
    if state.cancel_stage:
        ending.end_cancelled(decision, f"cleanup was skipped, as the run is blocked: {why.message}")
        return
    placement.release_turn(decision)
    if state.blocked.message != why.message:
        decision.note(Event(kind=KIND_BLOCKED, failure=why))
    state.status = STATUS_BLOCKED
    state.blocked.CopyFrom(why)
    if worker not in state.unfit:
        state.unfit.append(worker)
        del state.unfit[:-_MOST_UNFIT]
    due = decision.now + placement.UNBLOCK_PAUSES[0]
    decision.run.put(Item(kind=ITEM_KIND_TURN, since=decision.now, due=due))


def unblock(decision: Decision) -> None:
    state = decision.state
    state.status = STATUS_RUNNING
    state.ClearField("blocked")
    state.ClearField("unfit")
