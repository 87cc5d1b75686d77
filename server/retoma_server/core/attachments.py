"""Tracks the callers who keep a run alive by waiting for it."""

from dataclasses import dataclass
from typing import Literal

from retoma._shared.durations import describe
from retoma.v1.storage_pb2 import ITEM_KIND_ABANDON, ITEM_KIND_ATTACHMENT, Item
from retoma_server.core import cancel, steps
from retoma_server.core.decision import Decision, Operation
from retoma_server.core.run import ABANDON

# A caller who starts a run in one call needs a moment to wait for it in the next.
_FIRST_CALL_GRACE = 1.0

Fate = Literal["has ended", "is being cancelled", "goes on"]


@dataclass(slots=True)
class Attach(Operation[bool]):
    """Records that a caller is waiting. A caller who returns reuses its `step`.

    It returns False if the run has no `abandon_after`, has ended or is being cancelled.
    """

    step: int
    server: str
    # Tells this call from an earlier one by the same caller, whose hang-up may be seen later.
    call: int
    actor: str
    retries: int = 0

    def apply(self, decision: Decision) -> bool:
        run, state = decision.run, decision.state
        if run.closed or state.cancel_stage or not state.HasField("abandon_after"):
            return False
        if (earlier := run.item(self.step)) is not None and earlier.attempt > self.retries:
            return False  # a try that the caller gave up, read late by a server that was frozen
        run.change()
        if earlier is None:
            state.attachments += 1
        run.put(
            Item(
                step=self.step,
                kind=ITEM_KIND_ATTACHMENT,
                worker=self.server,
                claim=self.call,
                attempt=self.retries,
                name=self.actor,
                since=decision.now,
            )
        )
        # A caller who lost its server keeps its time to come back, whoever else looks in.
        if (waiting := run.item(ABANDON)) is not None and waiting.claim in (0, self.step):
            run.drop(ABANDON)
        return True


@dataclass(slots=True)
class Detach(Operation[Fate]):
    """Records that a caller has hung up, was killed or has gone silent.

    It returns how the run stands at that moment, which a later look might no longer find.
    """

    step: int
    call: int
    # A hang-up this close to the deadline is the deadline: the caller's clock began first.
    slack: float = 0.0
    # The server failed the call, so the caller will be back.
    lost: bool = False

    def apply(self, decision: Decision) -> Fate:
        run = decision.run
        settled = run.settled
        if (item := run.item(self.step)) is not None and item.claim == self.call:
            self._leave(decision, item)
        if settled:
            return "has ended"
        return "is being cancelled" if run.state.cancel_stage else "goes on"

    def _leave(self, decision: Decision, item: Item) -> None:
        state = decision.state
        if self.lost:
            lose(decision, item)
            return
        last = state.attachments == 1 and not state.abandon_after
        if last and 0 < state.deadline <= decision.now + self.slack:
            cancel.request(decision, state.expiry)
        _remove(decision, item, state.abandon_after, "hung up")


def lose(decision: Decision, item: Item) -> None:
    grace = max(decision.state.abandon_after, decision.world.lost_server_grace)
    _remove(decision, item, grace, "lost its server")
    if (waiting := decision.run.item(ABANDON)) is not None:
        waiting.claim = item.step
        decision.run.put(waiting)


def await_first_caller(decision: Decision) -> None:
    grace = max(decision.state.abandon_after, _FIRST_CALL_GRACE)
    _count_down(decision, grace, f"nobody waited for the run for {describe(grace)}", "")


def _remove(decision: Decision, item: Item, grace: float, what: str) -> None:
    state = decision.state
    if decision.run.closed:
        return
    decision.run.drop(item.step)
    state.attachments -= 1
    if state.cancel_stage:
        return
    message = f"the caller of run {state.id!r} {what}"
    if grace:
        message += f" and was not back within {describe(grace)}"
    waiting = decision.run.item(ABANDON)
    if waiting is not None and waiting.due >= decision.now + grace:
        return  # another caller still has longer to come back
    if grace:
        _count_down(decision, grace, message, item.name)
    elif not state.attachments:
        cancel.request(decision, steps.cancellation(message, state.id, item.name))


def _count_down(decision: Decision, grace: float, message: str, actor: str) -> None:
    why = steps.cancellation(message, decision.state.id, actor)
    due = decision.now + grace
    decision.run.put(Item(step=ABANDON, kind=ITEM_KIND_ABANDON, due=due, seconds=grace, expiry=why))


def abandon(decision: Decision, item: Item) -> None:
    # Time in which no server was there to come back to does not count.
    world = decision.world
    due = world.serving_since + min(item.seconds, world.lost_server_grace)
    if decision.state.attachments:
        decision.run.drop(ABANDON)
    elif decision.now < due:
        item.due = due
        decision.run.put(item)
    else:
        cancel.request(decision, item.expiry)
