"""Decides when a stored reaction is carried out, and what it then does to its run.

The reactions for one workflow and run id are taken in the order in which their events were
accepted. The commit that starts or cancels the run also marks the reaction as done, and is lost
unless that is still pending. So however many servers try, and however late, it acts once.
"""

from dataclasses import dataclass
from math import inf, nextafter
from typing import NamedTuple

from retoma._payloads import wire
from retoma.v1.history_pb2 import Payload, Start
from retoma.v1.storage_pb2 import RunState
from retoma.v1.triggers_pb2 import VERB_CANCEL, ReactionPlan
from retoma_server.core import cancel, steps
from retoma_server.core.decision import Decision, Operation
from retoma_server.core.run import Wanted
from retoma_server.core.starting import Create
from retoma_server.core.triggers import cause_text

# The server that accepts an event carries out its reactions. After this long, any server does.
_ABANDONED_AFTER = 2.0
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.2, 30.0
# A cancel whose commit is lost this often may be one that another server has carried out.
_CANCEL_TRIES = 4


class Pending(NamedTuple):
    """Holds a reaction that has yet to be carried out."""

    id: bytes
    event: bytes
    # When its event was accepted.
    at: float
    plan: ReactionPlan

    @property
    def ready_at(self) -> float:
        return self.at + self.plan.debounce


class Skip(NamedTuple):
    """Says that a reaction will never act, and why."""

    reason: str


class Wait(NamedTuple):
    """Says until when a reaction, and all behind it, must wait."""

    until: float


def first_delay(plan: ReactionPlan) -> float:
    """Return how long after its event any server should look at a reaction."""
    return plan.debounce or _ABANDONED_AFTER


def is_weaker(second: Pending, first: Pending) -> bool:
    """Return whether a start may be skipped where the one that it would replace would not be."""
    is_sure = [bool(it.plan.debounce and it.plan.restart) for it in (first, second)]
    return second.plan.reaction.verb != VERB_CANCEL and is_sure == [True, False]


def waits_for_run(reaction: Pending, due: float) -> bool:
    """Return whether the first in line has been put off until its id's run ends."""
    return reaction.plan.restart and due > reaction.ready_at


def debounced(first: Pending, second: Pending | None, now: float) -> Skip | Wait | None:
    """Say what keeps the first in line from acting now, if anything does.

    It goes by the events' own times, so a server that comes late decides the same.
    """
    if not first.plan.debounce:
        return None
    if second is not None and second.at < first.ready_at:
        return _displaced_by(second)
    return Wait(first.ready_at) if now < first.ready_at else None


def held_by(
    holder: RunState, first: Pending, second: Pending | None, now: float
) -> Skip | Wait | None:
    """Say what becomes of a start whose id a run has, or return None if it takes the id over."""
    plan = first.plan
    if holder.workflow != plan.reaction.workflow:
        return _of_another_workflow(holder)
    if holder.closed_at and plan.restart:
        return None
    if holder.closed_at:
        return Skip("the run with this id has ended, and only if_ended='restart' starts another")
    if not (plan.restart and (plan.debounce or holder.cancel_stage)):
        return Skip("the run with this id is still open")
    if second is not None and (plan.debounce or second.plan.reaction.verb == VERB_CANCEL):
        return _displaced_by(second)
    return Wait(now + min(max(_SHORTEST_PAUSE, (now - first.ready_at) / 4), _LONGEST_PAUSE))


def why_pending(reaction: Pending, now: float) -> str:
    if now < reaction.ready_at:
        return "it waits for the events with this id to pause"
    if reaction.plan.restart:
        return "it starts once no open run has this id"
    return "it is about to be carried out"


@dataclass(slots=True)
class StartRun(Create):
    """Creates the run of a reaction. It returns False if the id is taken or that is settled."""

    reaction: bytes = b""
    not_before: float = 0.0

    @classmethod
    def of(
        cls, pending: Pending, namespace: str, event: Payload, last: RunState | None
    ) -> "StartRun":
        """Build the operation. `last` is the id's last run, if there was one."""
        plan = pending.plan
        start = Start(
            id=plan.reaction.run_id,
            workflow=plan.reaction.workflow,
            queue=plan.queue,
            labels=plan.labels,
            actor=plan.actor,
            namespace=namespace,
            cause=plan.cause,
        )
        if plan.HasField("argument"):
            start.args.append(wire.with_body_of(event, plan.argument))
        # The run dates from when it was due. However late a server starts it, its waits then find
        # every event that came after that, and not the one that started it.
        since = pending.ready_at
        # Events up to the last run's end were that run's, unless it was only cleaning up.
        if last is not None and (plan.debounce or not last.cancel_stage):
            since = max(since, last.closed_at)
        since = nextafter(since, inf)
        header = RunState(created_at=since, triggered=True)
        return cls(start, inherited=header, reaction=pending.id, not_before=since)

    def apply(self, decision: Decision) -> bool:
        if created := Create.apply(self, decision):
            decision.run.change().reactions += (self.reaction,)
        return created


@dataclass(slots=True)
class CancelRun(Operation[Skip | bool]):
    """Cancels the run of a reaction. It returns False if the reaction must be read again."""

    pending: Pending
    tries: int = 0

    def wants(self) -> Wanted:
        return Wanted(whole=True)

    def apply(self, decision: Decision) -> Skip | bool:
        state, plan = decision.state, self.pending.plan
        if state.workflow != plan.reaction.workflow:
            return _of_another_workflow(state)
        if decision.run.closed:
            return Skip("the run with this id has ended")
        if state.cancel_stage:
            return Skip("the run with this id is stopping already")
        # A run that a trigger has started comes from an earlier reaction, whatever its time is.
        if state.created_at > self.pending.at and not state.triggered:
            return Skip("the run with this id was started after the event")
        if self.tries == _CANCEL_TRIES:
            return False
        self.tries += 1
        message = f"run {state.id!r} was cancelled by {cause_text(plan.cause)}"
        cancel.request(decision, steps.cancellation(message, state.id, plan.actor))
        decision.run.change().reactions += (self.pending.id,)
        return True


def _displaced_by(later: Pending) -> Skip:
    how = "called off" if later.plan.reaction.verb == VERB_CANCEL else "replaced"
    return Skip(f"it was {how} by {cause_text(later.plan.cause)}")


def _of_another_workflow(holder: RunState) -> Skip:
    return Skip(f"the id belongs to a run of workflow {holder.workflow}")
