"""Begins a history, for a new run or for one that continues as new."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from retoma._shared import amounts
from retoma._shared.sizes import LARGE
from retoma.v1 import storage_pb2 as stored
from retoma.v1.history_pb2 import (
    KIND_CREATED,
    KIND_SIGNAL,
    KIND_UPDATE,
    STATUS_RUNNING,
    Arguments,
    Event,
    Execution,
    Record,
    Start,
    Usage,
)
from retoma_server.core import (
    attachments,
    budgets,
    fairness,
    key_scheme,
    placement,
    signals,
    steps,
    updates,
)
from retoma_server.core.decision import Decision, Operation
from retoma_server.core.run import DEADLINE, Run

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
    time_limit: float | None = None
    abandon_after: float | None = None
    attach: "attachments.Attach | None" = None
    signal: "signals.Send | None" = None
    update: "updates.SendUpdate | None" = None
    # A fork's inputs, taken from its source.
    inputs: Sequence[Event] = ()
    priority: int = 0
    fairness_key: str = ""
    # The run that this one is a fork of, or whose id it takes over. For the latter, `replaces` is
    # that run's version. If that run is gone or has changed, nothing is stored.
    source: bytes = b""
    replaces: int = 0
    dedupe_key: str = ""
    # The run whose activity asks for a restart.
    by_run: str = ""

    def take_over(self, key: bytes, ended: stored.RunState, version: int) -> None:
        """Make this the next execution of an id whose run has ended."""
        self.source, self.replaces = key, version
        header = stored.RunState()
        header.CopyFrom(self.inherited or stored.RunState())
        header.earlier, header.predecessor = ended.earlier + 1, key
        header.restarted_by = self.by_run
        header.previous.CopyFrom(
            Execution(run=key, first_record=ended.first_record, records=ended.records)
        )
        # By these, its named children may take the ids of the ended run's.
        header.rerun_at = header.rerun_at or ended.closed_at
        header.tree = header.tree or fairness.tree_of(Run(key, ended))
        # Some of its dedupe keys move here. Counting too many only costs a read.
        header.receipt_count = ended.receipt_count
        self.inherited = header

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
        state.tracestate, state.baggage = start.tracestate, start.baggage
        state.status, state.created_at = STATUS_RUNNING, state.created_at or now
        if self.priority or self.fairness_key:
            state.priority, state.fairness_key = self.priority, self.fairness_key
        if start.labels:
            run.labels = dict(start.labels)
            state.label_names.extend(sorted(start.labels))
        if self.time_limit is not None:
            state.deadline = now + self.delay + self.time_limit
            state.expiry.CopyFrom(steps.expiry("deadline", self.time_limit, start.id))
        if start.HasField("budget"):
            budgets.open_own(decision, start.budget)
        if state.budgets:
            run.spending.count_detached(1)
        if start.HasField("fork"):
            state.spent.CopyFrom(told_at_first(start, self.inputs))
        _begin(decision, start)
        await_first_turn(decision, self.inputs, self.delay)
        if self.source:
            run.change().source = self.source, self.replaces
        if self.dedupe_key:
            run.remember(self.dedupe_key)
        if (message := self.signal or self.update) is not None:
            run.unseen.update(message.wants().dedupe_keys if self.replaces else ())
            message.apply(decision)
        if self.abandon_after is not None:
            state.abandon_after = self.abandon_after
            if self.attach is not None:
                self.attach.apply(decision)
            else:
                attachments.await_first_caller(decision)
        return True


def told_at_first(start: Start, inputs: Iterable[Event]) -> Usage:
    """Return the `spent()` that the code of a fork or a retry reaches by what it inherits."""
    return amounts.total_of([start.spent, *(it.spent for it in inputs if it.HasField("spent"))])


def await_first_turn(decision: Decision, inputs: Iterable[Event], delay: float = 0.0) -> None:
    """Store a new execution's deadline, its delay and the inputs that it inherits."""
    run, state, now = decision.run, decision.state, decision.now
    if state.deadline:
        run.put(stored.Item(step=DEADLINE, kind=stored.ITEM_KIND_DEADLINE, due=state.deadline))
    if delay or 0 < state.deadline <= now:
        # With no time left, the deadline is due before this is, and no code runs.
        run.put(stored.Item(kind=stored.ITEM_KIND_TURN, since=now, due=now + delay))
    for event in inputs:
        run.enqueue(_copy(event))
        if event.kind == KIND_UPDATE:
            updates.inherit(decision, event)
        state.barrier = state.accepted  # a result that overtook it would renumber the steps


def continue_as_new(decision: Decision, arguments: bytes, unread: Iterable[Event]) -> None:
    """Begin a fresh history. The run keeps its id, deadline, parent, callers and messages."""
    run, state = decision.run, decision.state
    carried = [_copy(event) for event in unread] + run.drain_inbox()
    why = steps.cancellation(f"run {state.id!r} continued as new", state.id)
    for item in run.all_items():
        is_handled = item.stage == stored.UPDATE_STAGE_BEGUN
        if item.step > 0 or item.kind == stored.ITEM_KIND_WAITS or is_handled:
            steps.withdraw(decision, item, why)
    state.generation, state.resumable_until = state.generation + 1, 0
    state.ClearField("retry_spans")
    state.ClearField("afresh_from")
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
        tracestate=state.tracestate,
        baggage=state.baggage,
    )
    if state.spent.ByteSize():
        start.spent.CopyFrom(state.spent)
        state.ClearField("untold")
    begin_again(decision, start)
    for event in carried:
        if event.kind == KIND_SIGNAL:
            run.enqueue(_copy(event))
        elif event.kind == KIND_UPDATE:
            updates.carry_over(decision, _copy(event))


def begin_again(decision: Decision, start: Start) -> None:
    """Leave the run's history behind, and begin another."""
    state = decision.state
    placement.release_turn(decision, keep_holder=True)
    decision.run.change().generations.append(state.records)
    state.first_record = state.records
    state.turns = state.history_bytes = state.semantics = 0
    state.build = ""
    _begin(decision, start)


def _begin(decision: Decision, template: Start) -> None:
    record = Record(at=decision.now)
    start = record.events.add(kind=KIND_CREATED, start=template).start
    start.at, start.semantics = decision.now, start.semantics or SEMANTICS
    start.deadline, start.generation = decision.state.deadline, decision.state.generation
    key_scheme.begin_history(decision, start)
    if decision.state.earlier:
        start.previous.CopyFrom(decision.state.previous)
    decision.run.append(record)
    decision.run.start = start
    decision.state.held_bytes = _COPIES * size if (size := start.ByteSize()) >= LARGE else 0


def _copy(event: Event) -> Event:
    copy = Event()
    copy.CopyFrom(event)
    return copy
