"""Taking back what a worker or a server held."""

from dataclasses import dataclass

from retoma.v1.history_pb2 import Failure
from retoma.v1.storage_pb2 import ITEM_KIND_ATTACHMENT, ITEM_KIND_TURN
from retoma_server.core import activities, attachments, placement
from retoma_server.core.decision import Command, Decision
from retoma_server.core.run import Wanted


@dataclass(slots=True)
class TakeBack(Command[None]):
    """The member's lease has ended, or it has left a turn unanswered."""

    member: str
    step: int
    # It said goodbye, having reported every attempt that it started.
    graceful: bool = False

    def wants(self) -> Wanted:
        return Wanted(steps={self.step})

    def apply(self, decision: Decision) -> None:
        item = decision.run.item(self.step)
        if item is None or item.worker != self.member:
            return
        if item.kind == ITEM_KIND_TURN:
            placement.release_turn(decision)
        elif item.kind == ITEM_KIND_ATTACHMENT:
            attachments.lose(decision, item)
        elif self.graceful:
            activities.hand_back(decision, item, started=False)
        else:
            message = f"the lease of worker {self.member} ended during attempt {item.attempt}"
            failure = Failure(type="WorkerLost", message=message)
            activities.fail_attempt(decision, item, failure, pause=0)
