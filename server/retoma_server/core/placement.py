"""Gives turns and attempts to workers, or leaves them in their lanes."""

from dataclasses import dataclass

from retoma._shared.protocol import is_closed
from retoma._shared.sizes import LARGE
from retoma.v1.history_pb2 import Options
from retoma.v1.storage_pb2 import ITEM_KIND_INLINE, ITEM_KIND_TURN, Item, RunState
from retoma.v1.worker_service_pb2 import Activation, Task
from retoma_server.core import budgets, fairness, lanes, updates
from retoma_server.core.decision import Decision, Operation
from retoma_server.core.lanes import LaneKind
from retoma_server.core.permits import is_limited, key_of
from retoma_server.core.run import PAGE_BYTES, TURN, NotLoaded, Wanted

DEFAULT_TIMEOUT = 600.0
# The worker enforces an attempt's timeout. The server steps in this much later.
TIMEOUT_GRACE = 1.0
# A blocked run is offered to a worker that has not failed it this often, and to any after the last.
UNBLOCK_PAUSES = (0.05, 1.0, 5.0, 15.0, 60.0)


def hand_out(decision: Decision) -> None:
    """End a decision by placing the attempts that it made ready, and a turn if one is needed."""
    run, state = decision.run, decision.state
    for position, step in enumerate(decision.offers):
        item = run.items.get(step)
        if item is None or item.worker:
            continue
        if item.HasField("blocked"):
            run.input_of(step)  # from its lane, it would go to any worker
        since = decision.now + position * 1e-6  # lanes are served in this order
        if is_limited(item):
            run.permits.release(item)
            item.claim = decision.new_claim()  # or its last permits would count again in a lane
            item.waiting_since = item.waiting_since or since
            item.flow = _flow_of(decision, item)
            if _waits_at_a_limit(decision, item):
                continue
        if not _start_attempt(decision, item):
            item.since, item.flow = since, _flow_of(decision, item)
            _queue(decision, item, item.home, apart=_is_apart(item))
    if (
        (state.accepted > state.consumed or not state.turns)
        and TURN not in run.items
        and not is_closed(state.status)
    ):
        offer_turn(decision, Item(kind=ITEM_KIND_TURN))


def activation(decision: Decision) -> Activation:
    state = decision.state
    run, mail = decision.run, Activation()
    mail.run, mail.claim, mail.turns = run.key, state.claim, state.turns
    mail.first_record, mail.records = state.first_record, state.records
    if run.inbox:
        mail.inputs.extend(run.inbox_page())
        updates.hold_back(run, mail.inputs)
    # Only in a history that it reads does a 0.1.0 worker find that it cannot take updates.
    must_read = state.updates and decision.world.has_first_release(state.namespace)
    if run.start is not None and not must_read:
        mail.start.CopyFrom(run.start)
    else:
        mail.run_id = state.id
    if state.HasField("suspicion"):
        mail.alone = state.suspicion.group == 1
    if decision.taken:
        mail.taken.update(decision.taken)
    return mail


def ticket_turn(decision: Decision, ticket: int) -> tuple[str, Activation] | None:
    """Give the decision's turn a ticket, so that a worker may take it before the commit.

    Returns None if the decision does more than ask for a turn. A turn has no effects, and counts
    only beside the item with its ticket, which is never reused.
    """
    run, changes = decision.run, decision.run.changes
    if changes is None or len(decision.worker_messages) != 1 or decision.followups:
        return None
    worker, mail = decision.worker_messages[0]
    if (
        not isinstance(mail, Activation)
        or (run.version and changes.records)
        or not (run.version or mail.HasField("start"))  # it would read a history that is not there
        or changes.messages
        or changes.hooks
        or any(item.due or item.lane for item in changes.items.values())
    ):
        return None
    run.items[TURN].ticket = mail.ticket = ticket
    return worker, mail


def release_turn(decision: Decision, *, keep_holder: bool = False) -> None:
    """Fence the holder out. If the run needs a turn, `hand_out` offers a fresh one."""
    decision.state.claim = decision.new_claim()
    if not keep_holder:
        decision.state.holder = ""
    decision.run.drop(TURN)


def turn_due(decision: Decision, item: Item) -> None:
    """Offer the turn of a run whose delayed start is over, or which is blocked and due a retry."""
    item.attempt += 1
    state = decision.state
    if not state.unfit or _is_apart(state) or item.attempt >= len(UNBLOCK_PAUSES):
        offer_turn(decision, item)
    elif not give_turn(decision, item, avoid=list(state.unfit)):
        item.due = decision.now + UNBLOCK_PAUSES[item.attempt]
        decision.run.put(item)


def offer_turn(decision: Decision, item: Item) -> None:
    """Give the turn to a worker, or leave it in its lane."""
    if not give_turn(decision, item):
        item.since, item.flow = decision.now, _flow_of(decision, item)
        state = decision.state
        _queue(decision, item, lanes.of_code(LaneKind.TURN, state), apart=_is_apart(state))


def _size_of(decision: Decision, item: Item) -> int:
    """Estimate the memory that a worker needs for an item. It is zero unless that is large."""
    state = decision.state
    if item.kind == ITEM_KIND_TURN:
        size = state.held_bytes + min(state.inbox_bytes, 2 * PAGE_BYTES)
    elif item.kind == ITEM_KIND_INLINE:
        size = state.held_bytes // max(1, state.item_count)  # its steps share the run's memory
    else:
        size = item.input_bytes
    return size if size >= LARGE else 0


def _flow_of(decision: Decision, item: Item) -> str:
    return fairness.flow_of(decision.run, item.options.priority, _size_of(decision, item))


def _queue(decision: Decision, item: Item, stem: str, *, apart: bool = False) -> None:
    flow = item.flow or (fairness.PERMITTED if item.permitted else "")
    item.lane = lanes.of_suspects(stem) if apart else lanes.in_flow(stem, flow)
    item.due = item.deadline
    decision.run.put(item)


def _waits_at_a_limit(decision: Decision, item: Item) -> bool:
    """Queue the attempt at the first of its limits that is known to have no room, if any is."""
    namespace, permits = decision.state.namespace, decision.run.permits
    for limit in item.options.limits[:]:
        key = key_of(namespace, limit)
        if (
            key in decision.refused
            or decision.world.is_contended(key)
            or permits.is_over(key, limit)
        ):
            _wait_at(decision, item, key)
            return True
    return False


def _wait_at(decision: Decision, item: Item, key: str) -> None:
    item.since = item.waiting_since or item.since
    item.claim = decision.new_claim()  # 0.1.0 may have given it permits without noting that
    decision.run.permits.touched[key] = True
    _queue(decision, item, lanes.at_limit(decision.state.namespace, key) + item.home)


def _hold_permits(decision: Decision, item: Item) -> None:
    """Let an attempt keep permits while it waits: for a lease, and twice as long each next time."""
    until = decision.now + decision.world.lease * 2 ** min(item.lapses, 20)
    item.due = min(until, item.deadline or until)
    decision.run.put(item)


def give_up_permits(decision: Decision, item: Item) -> None:
    """Free the permits that an attempt has kept in vain. It waits on without them."""
    item.lapses += 1
    if not item.permitted:
        decision.offers.append(item.step)
        return
    decision.run.permits.release(item)
    item.claim, item.since = decision.new_claim(), decision.now
    _queue(decision, item, item.home, apart=_is_apart(item))


def _is_apart(holder: RunState | Item) -> bool:
    """Return whether it is a suspect that must be tried alone, or in a small group."""
    return holder.HasField("suspicion") and holder.suspicion.group > 0


def give_turn(
    decision: Decision, item: Item, *, avoid: list[str] | None = None, queued: bool = False
) -> bool:
    run, state = decision.run, decision.state
    worker = decision.world.place(
        lanes.of_code(LaneKind.TURN, state),
        run.key,
        TURN,
        prefer=state.holder,
        avoid=avoid or (),
        queued=queued or bool(avoid),
        suspicion=state.suspicion if _is_apart(state) else None,
        size=_size_of(decision, item),
    )
    if worker is None:
        return False
    if worker != state.holder:
        state.claim = decision.new_claim()
        state.holder = worker
    item.worker, item.claim, item.since = worker, state.claim, decision.now
    item.lane, item.due = "", 0
    run.put(item)
    if state.accepted > state.consumed and state.consumed + 1 not in run.inbox:
        decision.followups.append(Redeliver(worker, TURN))
    else:
        decision.worker_messages.append((worker, activation(decision)))
    return True


def _start_attempt(
    decision: Decision, item: Item, *, queued: bool = False, admitted: bool = False
) -> bool:
    """Give an attempt to a worker with room, or to a budget's lane, and return whether it did.

    A `queued` one has had its turn in its lane.
    """
    run, step = decision.run, item.step
    has_account = item.HasField("account")
    if has_account and budgets.must_wait(decision, item):
        return True
    if step not in run.inputs and item.kind != ITEM_KIND_INLINE:
        return False
    avoid = list(item.unfit) if item.HasField("blocked") and not queued else ()
    worker = decision.world.place(
        item.home,
        run.key,
        step,
        prefer=decision.state.holder,
        avoid=avoid,
        queued=queued or bool(avoid),
        suspicion=item.suspicion if _is_apart(item) else None,
        size=_size_of(decision, item),
    )
    if worker is None:
        return False
    item.worker, item.lane, item.since = worker, "", decision.now
    item.claim = decision.new_claim()
    if is_limited(item):
        run.permits.take(item, decision.now, may_pass=admitted)
    if has_account or decision.state.HasField("untold"):
        budgets.start_attempt(decision, item)
    item.attempt += 1
    item.due = attempt_due(item, decision.now + timeout_of(item.options) + TIMEOUT_GRACE)
    run.put(item)
    decision.worker_messages.append((worker, _task(decision, item)))
    return True


def timeout_of(options: Options) -> float:
    return options.timeout or DEFAULT_TIMEOUT


def attempt_due(item: Item, timeout_at: float) -> float:
    if item.deadline and not item.options.shielded:
        return min(timeout_at, item.deadline)
    return timeout_at


def _task(decision: Decision, item: Item) -> Task:
    run, state = decision.run, decision.state
    # Assigning fields costs half of what passing them to the constructor does.
    task = Task()
    task.run, task.step, task.claim, task.name = run.key, item.step, item.claim, item.name
    task.attempt, task.idempotency_key, task.run_id = item.attempt, item.key, state.id
    if deadline := item.deadline:
        task.deadline = deadline
    if trace := state.trace:
        task.trace, task.tracestate = trace, state.tracestate
    if baggage := state.baggage:
        task.baggage = baggage
    if item.kind == ITEM_KIND_INLINE:
        task.inline.run, task.inline.turns = run.key, state.turns
        task.inline.first_record, task.inline.records = state.first_record, state.records
    elif item.stored_input and item.step in decision.own_inputs and item.worker == state.holder:
        task.own_input = True
    elif item.stored_input:
        task.stored_in = state.first_record
    else:
        task.arguments = run.input_of(item.step)
    if item.HasField("options"):
        task.options.CopyFrom(item.options)
        task.start_by = item.start_by
    if item.HasField("suspicion"):
        task.suspect, task.alone = True, item.suspicion.group == 1
    if item.HasField("progress"):
        task.progress.CopyFrom(item.progress)
    if item.HasField("account"):
        budgets.describe_task(state, item, task)
    return task


@dataclass(slots=True)
class Claim(Operation[bool]):
    """Gives an item that was found in a lane to a worker with room, and returns whether it did."""

    step: int

    def wants(self) -> Wanted:
        return Wanted(steps={self.step})

    def apply(self, decision: Decision) -> bool:
        item = decision.run.item(self.step)
        if item is None or not item.lane:
            return False
        if item.kind == ITEM_KIND_TURN:
            return give_turn(decision, item, queued=True)
        if lanes.kind_of(item.lane) is LaneKind.PERMIT or lanes.home_of(item.lane) != item.home:
            return False
        if is_limited(item) and not item.permitted and _waits_at_a_limit(decision, item):
            return True
        if item.kind != ITEM_KIND_INLINE:
            decision.run.input_of(self.step)
        return _start_attempt(decision, item, queued=True)


@dataclass(slots=True)
class Admit(Operation[bool]):
    """Moves on an attempt that has had its turn at a limit, and returns whether it did."""

    step: int
    lane: str
    key: str
    # The key at which it must wait next. With none, it takes its permits.
    next_key: str
    reserved_keys: tuple[str, ...] = ()

    def wants(self) -> Wanted:
        return Wanted(steps={self.step})

    def apply(self, decision: Decision) -> bool:
        run, item = decision.run, decision.run.item(self.step)
        if item is None or item.lane != self.lane:
            return False
        if any(key_of(run.state.namespace, it) in decision.refused for it in item.options.limits):
            return False
        if self.next_key:
            if self.key not in item.cleared:
                item.cleared.append(self.key)
            _wait_at(decision, item, self.next_key)
            run.permits.reserve(item, self.reserved_keys)
            if self.reserved_keys:
                _hold_permits(decision, item)
            return True
        if item.kind != ITEM_KIND_INLINE:
            run.input_of(self.step)
        if not _start_attempt(decision, item, admitted=True):
            item.claim = decision.new_claim()
            run.permits.take(item, decision.now, may_pass=True)
            _queue(decision, item, item.home, apart=_is_apart(item))
            _hold_permits(decision, item)
        return True


@dataclass(slots=True)
class Redeliver(Operation[None]):
    """Sends a worker what it holds and may never have received. The worker drops a repeat."""

    worker: str
    step: int

    def wants(self) -> Wanted:
        return Wanted(steps={self.step})

    def apply(self, decision: Decision) -> None:
        item = decision.run.item(self.step)
        if item is None or item.worker != self.worker:
            return
        if item.kind == ITEM_KIND_TURN:
            decision.worker_messages.append((self.worker, Snapshot().apply(decision)))
        else:
            decision.worker_messages.append((self.worker, _task(decision, item)))


class Snapshot(Operation[Activation]):
    """Reads where the run stands, with the head of its inbox."""

    __slots__ = ()

    def apply(self, decision: Decision) -> Activation:
        state = decision.state
        if state.accepted > state.consumed and state.consumed + 1 not in decision.run.inbox:
            raise NotLoaded(Wanted())
        return activation(decision)
