"""Commits a turn: the inputs that a run's code consumed, and the commands that it issued."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from retoma._payloads.splicing import sizes_of
from retoma._shared import amounts
from retoma._shared.errors import LimitExceeded, RetomaError
from retoma._shared.protocol import (
    ENDINGS,
    INPUTS,
    PREVIEW_CUT,
    SENDS,
    STEPS,
    UNKNOWN_STEPS,
    is_closed,
)
from retoma._shared.trace_headers import bounded_tracestate
from retoma.v1 import history_pb2 as history
from retoma.v1 import storage_pb2 as stored
from retoma.v1.history_pb2 import Arguments, Event, Failure, Record, StepInput
from retoma.v1.worker_service_pb2 import Turn
from retoma_server.core import (
    activities,
    approvals,
    attribution,
    blocking,
    budgets,
    cancel,
    children,
    ending,
    events,
    fairness,
    hooks,
    key_scheme,
    labels,
    oversize,
    placement,
    retry,
    starting,
    steps,
    streams,
    updates,
    waits,
)
from retoma_server.core.decision import Decision, Operation
from retoma_server.core.oversize import WITH_ARGUMENTS
from retoma_server.core.run import TURN, WAITS, Wanted

_TRACE_LENGTH = 128
# Only a 0.1.0 worker sends longer inputs whole, and keeping those would take quadratic space.
_LONGEST_KEPT = 32 * 1024


@dataclass(slots=True)
class ReportTurn(Operation[bool]):
    """Commits a worker's turn, and returns False if that is refused.

    The piggybacked results of a refused turn join the inbox, and are not lost.
    """

    worker: str
    report: int
    turn: Turn
    # It came in a message so large that a payload may be over the limit.
    large: bool = False
    # Hook tokens of this turn that a commit found other runs to own.
    taken: dict[str, str] | None = None
    # The turn's events. Each walk over a message's own list would wrap them anew.
    listed: list[Event] = field(init=False)
    # Its large inputs by step: each as it was sent, with its base and the sizes of its values.
    step_inputs: dict[int, tuple[bytes, int, list[int]]] = field(init=False)

    def __post_init__(self) -> None:
        self.listed = self.turn.record.events[:]
        self.step_inputs = {}
        if sent := self.turn.step_inputs:
            for step, body in sent.items():
                given = StepInput.FromString(body)
                self.step_inputs[step] = body, given.base, sizes_of(given)

    def note_taken(self, taken: dict[str, str]) -> None:
        opened = [e for e in self.listed if e.kind == history.KIND_HOOK and not e.inherited]
        asked = {event.options.token for event in opened if not event.failure.type}
        self.taken = {token: owner for token, owner in taken.items() if token in asked} or None
        if self.taken:
            # Keep those found earlier, or code that tries one token after another would loop.
            self.taken |= {e.options.token: e.failure.origin for e in opened if e.failure.origin}

    def wants(self) -> Wanted:
        listed = self.listed
        return Wanted(
            steps={event.scope or event.step for event in listed if event.scope or event.claim}
            | {event.step for event in listed if event.kind == history.KIND_WITHDRAW},
            whole=any(e.kind in ENDINGS for e in listed),
        )

    def apply(self, decision: Decision) -> bool:
        state, turn = decision.state, self.turn
        if is_closed(state.status):
            return False
        holds = turn.claim == state.claim and self.worker == state.holder
        if holds and self.report == state.report and self._is_committed(state):
            return True  # a repeat, after a lost receipt
        blocked = turn.blocked if turn.HasField("blocked") else self._unknown_command()
        if holds and state.HasField("suspicion"):
            decision.run.change()
            state.ClearField("suspicion")  # the worker has survived the turn
        if holds and blocked is None and self._may_commit(decision):
            if self._is_empty(state) or (error := self._over_limit(decision)) is None:
                self._commit(decision)
                return True
            _fail(decision, error)
            return False
        for event in self.listed:
            if event.claim and (item := activities.running(decision, event.step, event.claim)):
                budgets.settle(decision, item, event.usage)
                activities.succeed(decision, item, event.payload)
        if holds and not decision.run.closed:
            if blocked is not None:
                blocking.block(decision, self.worker, blocked)
            else:
                placement.release_turn(decision, keep_holder=True)
                decision.taken = self.taken
        return False

    def as_blocked(self, why: Failure) -> "ReportTurn":
        """Make a report that blocks the run, and keeps this turn's piggybacked results."""
        turn = Turn(claim=self.turn.claim, blocked=why)
        turn.record.events.extend(event for event in self.listed if event.claim)
        return ReportTurn(self.worker, self.report, turn, self.large)

    def _unknown_command(self) -> Failure | None:
        for event in self.listed:
            if event.kind in UNKNOWN_STEPS:
                return Failure(
                    type="Blocked",
                    message=f"Step {event.step} is a command of kind {event.kind}, which this "
                    "server does not know. Upgrade the servers, and the run goes on.",
                )
        return None

    def _may_commit(self, decision: Decision) -> bool:
        state = decision.state
        is_next = self.turn.record.turn == state.turns + 1 or self._is_empty(state)
        if not is_next or self.taken:
            return False
        if state.updates and not updates.are_in_order(decision.run, self.listed):
            return False
        if (ticket := self.turn.ticket) and not _has_ticket(decision, ticket):
            return False
        if self.large and oversize.in_results(self.turn, decision.world.limits.payload_bytes):
            return False
        consumed = state.consumed
        for event in self.listed:
            if event.number:
                consumed += 1
                if event.number != consumed or consumed > state.accepted:
                    return False
            elif event.claim and (
                consumed < state.barrier
                or state.cancel_stage == stored.CANCEL_STAGE_HELD
                or activities.running(decision, event.step, event.claim) is None
            ):
                return False
        return True

    def _is_committed(self, state: stored.RunState) -> bool:
        # An empty turn has the last one's number, and another worker's report may have had its id.
        is_read = all(event.number <= state.consumed for event in self.listed)
        return is_read and self.turn.record.turn == state.turns

    def _is_empty(self, state: stored.RunState) -> bool:
        """Return whether the code saw nothing, since all that came was updates that it left."""
        return (
            self.turn.record.turn == state.turns > 0
            and all(event.kind == history.KIND_UPDATE for event in self.listed)
            and all(event.reply_status != history.REPLY_STATUS_RUNNING for event in self.listed)
        )

    def _over_limit(self, decision: Decision) -> RetomaError | None:
        state, limits, listed = decision.state, decision.world.limits, self.listed
        if self.turn.chunks and (error := streams.over_limit(decision, self.turn.chunks)):
            return error
        if named := self.turn.labels:
            count = len(labels.names_after(decision, self.turn))
            if refusal := labels.over_limit(decision, named, count):
                return refusal
        if self.large and (big := oversize.in_commands(self.turn, state.id, limits.payload_bytes)):
            return big
        for step, (_, _, sizes) in self.step_inputs.items():
            if (size := max(sizes, default=0)) > limits.payload_bytes:
                it = next((e for e in listed if e.step == step and e.kind in STEPS), Event())
                if it.kind != history.KIND_INLINE:  # its input is only shown, so it can be left out
                    what = f"an argument of {it.name}"
                    return oversize.too_large(what, size, limits.payload_bytes)
        remedy = "call continue_as_new to begin a fresh history"
        if state.records - state.first_record >= limits.history_records:
            size = state.records - state.first_record + 1
            limit, what = limits.history_records, "records of history"
        elif state.history_bytes > limits.history_bytes:
            size, limit, what = state.history_bytes, limits.history_bytes, "bytes of history"
        elif state.item_count + len(listed) > limits.pending_steps:
            size = sum(item.step > 0 for item in decision.run.all_items())
            size += sum(e.kind in STEPS for e in listed)
            size -= sum(bool(e.claim) or e.kind == history.KIND_WITHDRAW for e in listed)
            limit, what = limits.pending_steps, "pending steps"
            remedy = "start them in batches, or spread them over children"
            if size <= limit:
                return None
        else:
            return None
        return LimitExceeded(
            f"run {state.id!r} has {size:,} {what}, and the limit is {limit:,}: {remedy}"
        )

    def _commit(self, decision: Decision) -> None:
        run, state, turn = decision.run, decision.state, self.turn
        record = Record()
        record.CopyFrom(turn.record)
        if is_recorded := record.turn > state.turns:
            run.append(record)
        run.change()
        consumed, offset = state.consumed, state.chunks
        if not state.turns:
            run.drop(TURN)
            run.start = None
            state.build = turn.build
            key_scheme.note_first_turn(state, self.listed[0].semantics if self.listed else 0)
            if turn.trace:
                state.trace = turn.trace[:_TRACE_LENGTH]
                if turn.HasField("tracestate"):
                    state.tracestate = bounded_tracestate(turn.tracestate)
        if state.status == history.STATUS_BLOCKED:
            blocking.unblock(decision)
        state.turns = record.turn
        state.report, state.held_bytes = self.report, turn.held_bytes
        state.now = at = record.at
        if turn.chunks:
            streams.append(decision, streams.WORKFLOW, turn.chunks)
        if turn.labels or turn.removed_labels:
            labels.apply(decision, turn)
        # Also those of steps that never start, since a later input may build on them.
        if self.step_inputs:
            decision.own_inputs = {step: sum(it[2]) for step, it in self.step_inputs.items()}
            for step, (body, base, sizes) in self.step_inputs.items():
                if max(sizes, default=0) <= decision.world.limits.payload_bytes:
                    run.change().step_inputs[state.first_record, step] = base, body
        arguments = iter(turn.arguments[:])
        last, left_out, has_signals = None, [], False
        for place, event in enumerate(record.events[:]):
            kind = event.kind
            if kind == history.KIND_UPDATE:
                event.CopyFrom(run.dequeue())
                if not updates.consume(decision, self.listed[place], event, offset):
                    left_out.append(place)
            elif kind in INPUTS:
                _consume(decision, event, at)
                has_signals |= kind == history.KIND_SIGNAL
            elif kind in STEPS:
                _issue(decision, event, next(arguments) if kind in WITH_ARGUMENTS else None, at)
            elif kind in ENDINGS:
                last = event
            elif kind == history.KIND_WITHDRAW:
                _withdraw(decision, event.step)
            elif kind == history.KIND_REPLY:
                updates.store_reply(decision, event)
        for place in reversed(left_out):
            del record.events[place]
        if turn.lists_takings or (has_signals and WAITS in run.items):
            decision.signals = attribution.readings_in(turn, record)
        if is_recorded:
            state.history_bytes += record.ByteSize()
        fairness.widen_children(run)
        if state.consumed > consumed:
            run.drop(TURN)
        if last is not None:
            _finish(decision, turn, last, arguments)
        elif turn.HasField("waits") or WAITS in run.items:
            waits.set_waits(decision, turn)
        if decision.signals:  # they have changed no wait that is stored
            approvals.waits_changed(decision, waits.pages_of(run), waits.pages_of(run), "")
        if last is None and state.open_updates:
            updates.offer(decision, turn.ready_for)


def _has_ticket(decision: Decision, ticket: int) -> bool:
    item = decision.run.item(TURN)
    return item is not None and item.ticket == ticket


def _consume(decision: Decision, event: Event, at: float) -> None:
    """Replace the turn's reference to an input with the input itself."""
    if event.number:
        cleanup = event.seconds
        event.CopyFrom(decision.run.dequeue())
        if event.kind == history.KIND_CANCEL:
            event.seconds = cleanup
            cancel.begin_cleanup(decision, at, cleanup)
    elif event.claim:
        item = decision.run.items[event.step]
        event.claim, event.attempt, event.started_at = 0, item.attempt, item.since
        budgets.settle(decision, item, event.usage)
        if event.HasField("spent"):
            # The code has been told this much already.
            amounts.add(item.account.spent, event.spent, -1)
        decision.run.drop(event.step)


def _issue(decision: Decision, command: Event, arguments: bytes | None, at: float) -> None:
    kind = command.kind
    if kind == history.KIND_ACTIVITY and arguments and command.preview.endswith(PREVIEW_CUT):
        _keep_input(decision, command.step, arguments)
    earlier = None
    if command.step <= decision.state.resumable_until:
        earlier = decision.run.item(command.step)
        decision.run.drop(command.step)
    if command.inherited or command.HasField("failure"):
        return  # a fork has its result already, or the code was told at once that it failed
    if kind == history.KIND_TIMER:
        seconds = retry.bounded(command.seconds)
        decision.run.put(
            stored.Item(
                step=command.step,
                kind=stored.ITEM_KIND_TIMER,
                name=command.name,
                since=at,
                due=at + seconds,
                seconds=seconds,
            )
        )
    elif decision.state.cancel_stage in steps.CANCEL_UNSEEN:
        return  # it never starts, and the worker cancels it when the code sees why
    elif kind in (history.KIND_ACTIVITY, history.KIND_INLINE):
        activities.schedule(decision, command, arguments)
    elif kind == history.KIND_CHILD:
        children.start_child(decision, command, arguments or b"", at, earlier)
    elif kind == history.KIND_HOOK:
        hooks.open_hook(decision, command, at)
    elif kind == history.KIND_WAIT_EVENT:
        events.wait(decision, command, at)
    elif kind in SENDS:
        children.send(decision, command, arguments)


def _keep_input(decision: Decision, step: int, arguments: bytes) -> None:
    """Keep an input that is too long for its preview, and too short to be sent as a difference."""
    if len(arguments) <= _LONGEST_KEPT:
        body = StepInput(outline=Arguments.FromString(arguments)).SerializeToString()
        decision.run.change().step_inputs[decision.state.first_record, step] = 0, body


def _withdraw(decision: Decision, step: int) -> None:
    item = decision.run.item(step)
    if item is None:
        return
    state = decision.state
    why = steps.cancellation(f"run {state.id!r} stopped waiting for step {step}", state.id)
    if item.kind == stored.ITEM_KIND_CHILD and 0 < item.deadline <= decision.now:
        decision.run.drop(step)  # the same deadline ends the child, and is the truer reason
    elif steps.is_shielded(item):
        item.stopping = True
        decision.run.put(item)
    elif item.kind in steps.ATTEMPTED and item.options.shielded:
        steps.fail(decision, step, why)  # the code waits to hear that it never started
    else:
        steps.withdraw(decision, item, why)


def _finish(decision: Decision, turn: Turn, last: Event, arguments: Iterator[bytes]) -> None:
    state = decision.state
    if state.cancel_stage:
        cut = ""
        if last.kind == history.KIND_FAIL and last.failure.reason != history.REASON_CANCELLED:
            cut = f"cleanup raised {last.failure.type}: {last.failure.message}"
        ending.end_cancelled(decision, cut, turn.unread)
    elif last.kind == history.KIND_CONTINUE:
        starting.continue_as_new(decision, next(arguments), turn.unread)
    elif last.kind == history.KIND_COMPLETE:
        ending.end(decision, history.STATUS_COMPLETED, result=last.payload, unread=turn.unread)
        last.ClearField("payload")  # the closing note has it
    else:
        ending.end(decision, history.STATUS_FAILED, failure=last.failure, unread=turn.unread)
        last.ClearField("failure")


def _fail(decision: Decision, error: RetomaError) -> None:
    if decision.state.cancel_stage:
        ending.end_cancelled(decision, str(error))
    else:
        ending.end(decision, history.STATUS_FAILED, failure=steps.refusal(error))
