"""Takes back the work that a worker or a server held."""

from dataclasses import dataclass

from retoma.v1.history_pb2 import Failure
from retoma.v1.storage_pb2 import ITEM_KIND_ATTACHMENT, ITEM_KIND_INLINE, ITEM_KIND_TURN, Item
from retoma_server.core import activities, attachments, blocking, placement, retry, suspects
from retoma_server.core.decision import Decision, Operation
from retoma_server.core.run import Wanted
from retoma_server.core.suspects import Death

# A run that kills workers is tried again after a pause that grows from the first to the last.
_FIRST_PAUSE = 60.0
_LAST_PAUSE = 86400.0
_CAUSES = "It may exit the process, crash in native code, or use too much memory"


@dataclass(slots=True)
class TakeBack(Operation[str | None]):
    """Takes an item from a member whose lease has ended, or which left a turn unanswered.

    If the item is found to have killed the member, the result is a sentence that says so.
    """

    member: str
    step: int
    # It said goodbye, having reported every attempt that it started.
    graceful: bool = False
    # Set if its lease ran out.
    death: Death | None = None

    def wants(self) -> Wanted:
        return Wanted(steps={self.step})

    def apply(self, decision: Decision) -> str | None:
        item = decision.run.item(self.step)
        if item is None or item.worker != self.member:
            return None
        if item.kind == ITEM_KIND_ATTACHMENT:
            attachments.lose(decision, item)
        elif item.kind == ITEM_KIND_TURN:
            return _lose_turn(decision, item, self.death)
        elif self.graceful:
            activities.hand_back(decision, item, started=False)
        else:
            return _lose_attempt(decision, item, self.death)
        return None


def _lose_turn(decision: Decision, item: Item, death: Death | None) -> str | None:
    state, suspicion = decision.state, decision.state.suspicion
    placement.release_turn(decision)
    if death is None or not suspects.accuse(suspicion, item, death):
        return None
    suspicion.code = death.code
    verdict = f"workflow {state.workflow} of run {state.id!r} kills the workers that run its code"
    why = Failure(
        type="WorkerLost",
        message=f"The code of workflow {state.workflow} kills the workers that run it, the last "
        f"time while it was being tried alone. {_CAUSES}. Deploy mended code, and the run goes on.",
    )
    pause = _FIRST_PAUSE * 4 ** min(suspicion.deaths_alone - 1, 8)
    blocking.block(decision, item.worker, why, pause=min(pause, _LAST_PAUSE))
    return verdict


def _lose_attempt(decision: Decision, item: Item, death: Death | None) -> str | None:
    verdict = None
    message = f"the lease of worker {item.worker} ended during attempt {item.attempt}"
    if death is not None and suspects.accuse(item.suspicion, item, death):
        item.excused = 0  # the earlier deaths were its doing too
        what = f"{'step' if item.kind == ITEM_KIND_INLINE else 'activity'} {item.name}"
        verdict = f"{what} of run {decision.state.id!r} kills the workers that run it"
        message = (
            f"{what} kills the workers that run it: {item.suspicion.deaths} have died, the last "
            f"({item.worker}) while attempt {item.attempt} was being tried alone. {_CAUSES}"
        )
    elif retry.policy_of(item.options).attempts != 1:  # at most once still means at most once
        item.excused += 1
    failure = Failure(type="WorkerLost", message=message)
    activities.fail_attempt(decision, item, failure, pause=None if verdict else 0)
    return verdict
