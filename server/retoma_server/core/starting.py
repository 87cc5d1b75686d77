"""Begins a history, for a new run or for one that continues as new."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from retoma._shared.sizes import LARGE
from retoma.v1 import storage_pb2 as stored
from retoma.v1.history_pb2 import (
    KIND_CREATED,
    KIND_SIGNAL,
    STATUS_RUNNING,
    Arguments,
    Event,
    Record,
    Start,
)
from retoma_server.core import attachments, placement, signals, steps
from retoma_server.core.decision import Decision, Operation
from retoma_server.core.run import DEADLINE

# The replay rules that every worker knows. The first turn of a history may choose newer ones.
SEMANTICS = 1
# A worker has a run's input both as it came and as values.
_COPIES = 2


@dataclass(slots=True)
class Create(Operation[bool]):
    """Fills in a run that is not stored yet. It returns False if the run exists already."""

    start: Start
    # Any of the header's links to a parent, deadline and key base.
    inherited: stored.RunState | None = None
    delay: float = 0.0
    budget: float | None = None
    abandon_after: float | None = None
    attach: "attachments.Attach | None" = None
    signal: "signals.Send | None" = None
    # A fork's inputs, taken from its source.
    inputs: Sequence[Event] = ()
    priority: int = 0
    fairness_key: str = ""

    def apply(self, decision: Decision) -> bool:
        run, state, now = decision.run, decision.state, decision.now
        if run.version or run.changes:
            return False
        start = self.start
        run.change()
        if self.inherited is not None:
            state.MergeFrom(self.inherited)
        state.namespace, state.id = start.namespace, start.id
        state.workflow, state.queue, state.trace = start.workflow, start.queue, start.trace
        state.status, state.created_at = STATUS_RUNNING, state.created_at or now
        if self.priority or self.fairness_key:
            state.priority, state.fairness_key = self.priority, self.fairness_key
        if start.labels:
            run.labels = dict(start.labels)
        if self.budget is not None:
            state.deadline = now + self.delay + self.budget
            state.expiry.CopyFrom(steps.expiry("deadline", self.budget, start.id))
        _begin(decision, start)
        if state.deadline:
            run.put(stored.Item(step=DEADLINE, kind=stored.ITEM_KIND_DEADLINE, due=state.deadline))
        if self.delay or 0 < state.deadline <= now:
            # With no time left, the deadline is due before this is, and no code runs.
            run.put(stored.Item(kind=stored.ITEM_KIND_TURN, since=now, due=now + self.delay))
        for event in self.inputs:
            run.enqueue(_copy(event))
            state.barrier = state.accepted  # a result that overtook it would renumber the steps
        if self.signal is not None:
            self.signal.apply(decision)
        if self.abandon_after is not None:
            state.abandon_after = self.abandon_after
            if self.attach is not None:
                self.attach.apply(decision)
            else:
                attachments.await_first_caller(decision)
        return True


def continue_as_new(decision: Decision, arguments: bytes, unread: Iterable[Event]) -> None:
    """Begin a fresh history. The run keeps its id, deadline, parent, callers and signals."""
    run, state = decision.run, decision.state
    carried = [_copy(event) for event in unread] + run.drain_inbox()
    why = steps.cancellation(f"run {state.id!r} continued as new", state.id)
    for item in run.all_items():
        if item.step > 0 or item.kind == stored.ITEM_KIND_WAITS:
            steps.withdraw(decision, item, why)
    placement.release_turn(decision, keep_holder=True)
    run.change().generations.append(state.records)
    state.generation += 1
    state.first_record = state.records
    state.turns = state.history_bytes = state.semantics = 0
    state.build = ""
    given = Arguments.FromString(arguments)
    start = Start(
        id=state.id,
        workflow=state.workflow,
        queue=state.queue,
        args=given.values,
        defaults=given.defaults,
        parent_id=state.parent_id,
        namespace=state.namespace,
        seed=state.key_base,
        trace=state.trace,
    )
    _begin(decision, start)
    for event in carried:
        if event.kind == KIND_SIGNAL:
            run.enqueue(_copy(event))


def _begin(decision: Decision, template: Start) -> None:
    record = Record(at=decision.now)
    start = record.events.add(kind=KIND_CREATED, start=template).start
    start.at, start.semantics = decision.now, start.semantics or SEMANTICS
    start.deadline, start.generation = decision.state.deadline, decision.state.generation
    decision.run.append(record)
    decision.run.start = start
    decision.state.held_bytes = _COPIES * size if (size := start.ByteSize()) >= LARGE else 0


def _copy(event: Event) -> Event:
    copy = Event()
    copy.CopyFrom(event)
    return copy
