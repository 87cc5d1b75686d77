"""Stops a run that is cancelled, is terminated or has passed its deadline.

A cancel is stored state. Storing it stops the run's attempts and passes it to the children, with
no turn of the code. The code hears of it later, and may then clean up.
"""

from dataclasses import dataclass

from retoma._shared.durations import describe
from retoma.v1 import storage_pb2 as stored
from retoma.v1.history_pb2 import (
    KIND_CANCEL,
    KIND_CLEANUP_CUT,
    KIND_STOPPING,
    REASON_DEADLINE,
    REASON_TERMINATED,
    STATUS_TERMINATED,
    Event,
    Failure,
)
from retoma_server.core import ending, repeats, retry, steps
from retoma_server.core.decision import Decision, Operation
from retoma_server.core.run import CLEANUP, TURN, Wanted


@dataclass(slots=True)
class Cancel(Operation[None]):
    """Cancels, or terminates if that is the failure's reason. An ended run is left alone."""

    why: Failure
    not_before: float = 0.0
    # Set if the parent sends it. One from an execution that has since been retried is void.
    parent_retries: int | None = None
    # Set if it goes to whichever run has an id, and may be delivered again after a restart.
    lasting_key: str = ""
    sender: repeats.Sender | None = None

    def _keys(self) -> list[str]:
        return [it for it in (self.lasting_key, self.sender and self.sender.message_key) if it]

    def wants(self) -> Wanted:
        return Wanted(dedupe_keys=set(self._keys()), whole=True)

    def apply(self, decision: Decision) -> None:
        if decision.run.closed or repeats.has_had(decision.run, self.lasting_key, self.sender):
            return
        decision.run.remember_unseen(self._keys())
        if self.parent_retries is not None and self.parent_retries < decision.state.parent_retries:
            return
        if self.why.reason != REASON_TERMINATED:
            request(decision, self.why)
        elif decision.run.settled:
            # Callers have heard of the deadline already, and must not be contradicted.
            cut = f"cleanup was cut short: {self.why.message}"
            ending.end_cancelled(decision, cut, termination=self.why)
        else:
            skipped = Failure(message="cleanup was skipped, as the run was terminated")
            decision.note(Event(kind=KIND_CLEANUP_CUT, failure=skipped))
            decision.state.cancel.CopyFrom(self.why)
            ending.end(decision, STATUS_TERMINATED, failure=self.why)


def request(decision: Decision, why: Failure) -> None:
    run, state = decision.run, decision.state
    if state.cancel_stage:
        return
    items = run.all_items()
    decision.note(Event(kind=KIND_STOPPING, failure=why))
    state.cancel.CopyFrom(why)
    state.cancel_stage = stored.CANCEL_STAGE_HELD
    if why.reason == REASON_DEADLINE:
        ending.tell_parent(decision, None, why)
    if not state.turns:
        ending.end_cancelled(decision)
        return
    for item in items:
        if steps.is_shielded(item):
            item.stopping = True
            state.shielded += 1
            run.put(item)
        elif item.step == TURN:
            if item.lane:
                run.drop(TURN)  # it is offered again, as cleanup
        elif item.kind not in _KEPT and item.stage != stored.UPDATE_STAGE_BEGUN:
            steps.withdraw(decision, item, why)
    if not state.shielded:
        _deliver(decision)


_KEPT = (stored.ITEM_KIND_TIMER, stored.ITEM_KIND_ATTACHMENT)


def attempt_ended(decision: Decision, item: stored.Item) -> None:
    state = decision.state
    if item.stopping and state.cancel_stage == stored.CANCEL_STAGE_HELD:
        state.shielded -= 1
        if not state.shielded:
            _deliver(decision)


def _deliver(decision: Decision) -> None:
    if decision.state.unfit:
        ending.end_cancelled(decision, "cleanup was skipped, as the run is blocked")
        return
    decision.state.cancel_stage = stored.CANCEL_STAGE_IN_INBOX
    decision.enqueue(Event(kind=KIND_CANCEL, failure=decision.state.cancel), barrier=True)


def begin_cleanup(decision: Decision, seen_at: float, seconds: float) -> None:
    """Record that the code has seen the cancel. What it issues from now on is cleanup."""
    state = decision.state
    seconds = retry.bounded(seconds)
    state.cancel_stage = stored.CANCEL_STAGE_SEEN
    state.cleanup_until = seen_at + seconds
    state.expiry.CopyFrom(steps.expiry("cleanup time", seconds, state.id))
    decision.run.put(
        stored.Item(
            step=CLEANUP, kind=stored.ITEM_KIND_CLEANUP, due=state.cleanup_until, seconds=seconds
        )
    )


def deadline_passed(decision: Decision, item: stored.Item) -> None:
    decision.run.drop(item.step)
    request(decision, decision.state.expiry)


def cleanup_over(decision: Decision, item: stored.Item) -> None:
    ending.end_cancelled(decision, f"cleanup was cut short after {describe(item.seconds)}")
