"""Handles the steps that act on another run: starting a child, signalling and cancelling."""

from dataclasses import dataclass

from retoma._shared import amounts
from retoma._shared.errors import LimitExceeded
from retoma.v1 import storage_pb2 as stored
from retoma.v1.history_pb2 import (
    KIND_CHILD_STARTED,
    KIND_RESULT,
    KIND_SEND_CANCEL,
    Arguments,
    Event,
    Failure,
    Start,
)
from retoma_server.core import budgets, ending, fairness, labels, retry, retry_spans, steps
from retoma_server.core.decision import Decision, Operation
from retoma_server.core.run import Wanted

_LONGEST_ID_PREFIX = 60


def start_child(
    decision: Decision,
    command: Event,
    arguments: bytes,
    reached_at: float,
    earlier: stored.Item | None,
) -> None:
    """Start a child. If `earlier` is that very child from before a retry, it goes on instead."""
    state, options = decision.state, command.options
    error = labels.over_limit(decision, options.labels, len(options.labels))
    if error := error or budgets.over_limit(decision, command):
        steps.fail(decision, command.step, steps.refusal(error))
        return
    limit = decision.world.limits.tree_depth
    depth = 0 if options.detached else state.depth + 1
    if depth > limit:
        error = LimitExceeded(
            f"child {command.name} would be {depth} levels deep, and the limit is {limit}: "
            "loop with continue_as_new instead of nesting"
        )
        steps.fail(decision, command.step, steps.refusal(error))
        return
    if command.run_id and steps.refuses_name(decision, command.step, command.run_id, "the id"):
        return
    key, seed = decision.world.new_key(), steps.key_of(decision, command)
    run_id = command.run_id or f"{command.name[:_LONGEST_ID_PREFIX]}-{key.hex()[-20:]}"
    if earlier is not None and earlier.key == seed.hex() and command.run_id in ("", earlier.run_id):
        key, run_id = earlier.child, earlier.run_id
    deadline, expiry = (0.0, None) if options.detached else steps.deadline_of(decision, command)
    if options.HasField("deadline"):
        seconds = retry.bounded(options.deadline)
        if not deadline or reached_at + seconds < deadline:
            deadline, expiry = reached_at + seconds, steps.expiry("deadline", seconds, run_id)
    if expiry is not None and deadline <= decision.now:
        steps.fail(decision, command.step, expiry)
        return
    item = _await_delivery(decision, command, stored.ITEM_KIND_CHILD, run_id)
    item.child, item.deadline = key, deadline
    item.options.CopyFrom(options)
    message = stored.Message(
        target=key,
        target_id=run_id,
        step=item.step,
        claim=item.claim,
        acknowledge=options.acknowledge,
        retries=state.retries,
    )
    above = [*state.budgets[:], *budgets.open_blocks(decision, command)]
    if earlier is not None and earlier.child == key:
        as_it_is = earlier.options.detached
        message.resume.CopyFrom(
            stored.ResumeChild(deadline=deadline, expiry=expiry, as_it_is=as_it_is, budgets=above)
        )
        if options.HasField("budget"):
            message.resume.budget.CopyFrom(options.budget)
    else:
        message.start.start.CopyFrom(_start_of(decision, command, arguments, run_id, seed))
        header = stored.RunState(
            parent=decision.run.key,
            parent_id=state.id,
            parent_step=command.step,
            parent_retries=state.retries,
            # From when it was asked for, as its key is: lists find a time by the key.
            created_at=decision.now,
            rerun_at=state.rerun_at,
            depth=depth,
            key_base=seed,
            keys_by_call=state.keys_by_call,
            deadline=deadline,
            expiry=expiry,
            lineage=budgets.lineage_below(state.lineage or decision.run.key, key),
            budgets=above,
        )
        fairness.bequeath(decision.run, header, options.priority, detached=options.detached)
        message.start.state.CopyFrom(header)
    decision.send(message)


def _start_of(
    decision: Decision, command: Event, arguments: bytes, run_id: str, seed: bytes
) -> Start:
    state, given = decision.state, Arguments.FromString(arguments)
    return Start(
        id=run_id,
        workflow=command.name,
        queue=command.options.queue or "default",
        labels=command.options.labels,
        args=given.values,
        origin=given.origin,
        defaults=given.defaults,
        seed=seed,
        parent_id=state.id,
        namespace=state.namespace,
        trace=state.trace,
        tracestate=state.tracestate,
        baggage=state.baggage,
        budget=command.options.budget if command.options.HasField("budget") else None,
    )


def is_forerunner(holder: stored.RunState, child: stored.NewChild) -> bool:
    """Return whether the run that has a child's id is that child, from an earlier execution."""
    return (
        bool(holder.parent)
        and holder.workflow == child.start.workflow
        and holder.created_at <= child.state.rerun_at
        and holder.tree in (b"", child.state.tree)  # 0.1.0 noted none
    )


def send(decision: Decision, command: Event, arguments: bytes | None) -> None:
    item = _await_delivery(decision, command, stored.ITEM_KIND_SEND, command.run_id)
    state = decision.state
    message = stored.Message(target_id=command.run_id, step=item.step, claim=item.claim)
    sender, message.rerun_at = state.id, state.rerun_at
    message.sender_id = sender
    message.earlier_retries.extend(state.retry_spans[:-1])
    request_id = retry_spans.request_id(state, command)
    if command.kind == KIND_SEND_CANCEL:
        reason = f": {command.preview}" if command.preview else ""
        why = steps.cancellation(f"cancelled by run {sender!r}{reason}", sender, f"run {sender}")
        message.cancel.CopyFrom(why)
        message.request_id = request_id
    else:
        message.signal.name, message.signal.actor = command.name, f"run {sender}"
        message.signal.payload.CopyFrom(Arguments.FromString(arguments or b"").values[0])
        message.signal.request_id, message.signal.arrived_at = request_id, command.arrived_at
    decision.send(message)


def _await_delivery(
    decision: Decision, command: Event, kind: "stored.ItemKind.ValueType", run_id: str
) -> stored.Item:
    item = stored.Item(
        step=command.step,
        kind=kind,
        name=command.name,
        run_id=run_id,
        since=decision.now,
        claim=decision.new_claim(),
    )
    decision.run.put(item)
    return item


@dataclass(slots=True)
class Delivered(Operation[None]):
    """Records that a message from this run has reached its target, or was refused there."""

    message: stored.Message
    # The message's place in the outbox.
    number: int
    refusal: Failure | None

    def wants(self) -> Wanted:
        return Wanted(steps={self.message.step})

    def apply(self, decision: Decision) -> None:
        run, message, refusal = decision.run, self.message, self.refusal
        item = run.item(message.step)
        if item is None or item.claim != message.claim:
            return
        # Neither a dropped repeat nor the cancel of an ended run leaves a trace in its target.
        if refusal is not None or message.HasField("cancel") or message.rerun_at:
            run.remember(_done_with(self.number))
        if refusal is not None or item.kind == stored.ITEM_KIND_SEND:
            run.drop(item.step)
            decision.enqueue(Event(kind=KIND_RESULT, step=item.step, failure=refusal))
        else:
            item.claim = 0
            run.put(item)
            decision.enqueue(Event(kind=KIND_CHILD_STARTED, step=item.step, run_id=item.run_id))


@dataclass(slots=True)
class IsDoneWith(Operation[bool]):
    """Asks whether the run's code has been told the end of a message that left no trace."""

    number: int

    def wants(self) -> Wanted:
        return Wanted(dedupe_keys={_done_with(self.number)})

    def apply(self, decision: Decision) -> bool:
        return decision.run.has_seen(_done_with(self.number))


def _done_with(number: int) -> str:
    return f"x:{number}"


@dataclass(slots=True)
class ChildEnded(Operation[None]):
    """Gives a child's outcome to its parent, if the parent still waits for that child."""

    child: bytes
    outcome: Event
    not_before: float = 0.0
    # Of the parent's execution that it is meant for.
    retries: int = 0
    # The message's place in the child's outbox.
    number: int = 0

    @property
    def _dedupe_keys(self) -> set[str]:
        return {f"u:{self.child.hex()}:{self.number}"} if self.outcome.HasField("spent") else set()

    def wants(self) -> Wanted:
        return Wanted(steps={self.outcome.step}, dedupe_keys=self._dedupe_keys)

    def apply(self, decision: Decision) -> None:
        item = decision.run.item(self.outcome.step)
        # What it spent counts once, also if nothing waits for it any more.
        for key in self._dedupe_keys:
            if not decision.run.has_seen(key):
                decision.run.remember(key)
                amounts.add(decision.state.spent, self.outcome.spent)
                amounts.add(decision.state.untold, self.outcome.spent)
                ending.tell_parent_of_usage(decision)
        if item is not None and item.child == self.child and self.retries == decision.state.retries:
            decision.run.drop(item.step)
            outcome = Event()
            outcome.CopyFrom(self.outcome)
            outcome.ClearField("spent")
            decision.enqueue(outcome)
