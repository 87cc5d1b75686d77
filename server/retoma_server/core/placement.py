"""Gives turns and attempts to workers, or leaves them in their lanes."""

from dataclasses import dataclass

from retoma._shared.protocol import is_closed
from retoma.v1.history_pb2 import Options
from retoma.v1.storage_pb2 import ITEM_KIND_INLINE, ITEM_KIND_TURN, Item, RunState
from retoma.v1.worker_service_pb2 import Activation, Task
from retoma_server.core import lanes
from retoma_server.core.decision import Decision, Operation
from retoma_server.core.lanes import LaneKind
from retoma_server.core.run import TURN, NotLoaded, Wanted

DEFAULT_TIMEOUT = 600.0
# The worker enforces an attempt's timeout. The server steps in this much later.
TIMEOUT_GRACE = 1.0
# A blocked run is offered to a worker that has not failed it this often, and to any after the last.
UNBLOCK_PAUSES = (0.05, 1.0, 5.0, 15.0, 60.0)
# A suspect that waits is offered anew this often, since a 0.1.0 server does not look in its lane.
_SUSPECT_PAUSE = 60.0


def hand_out(decision: Decision) -> None:
    """End a decision by placing the attempts that it made ready, and a turn if one is needed."""
    run, state = decision.run, decision.state
    for position, step in enumerate(decision.offers):
        item = run.items.get(step)
        if item is None or item.worker:
            continue
        if item.HasField("blocked") and not item.gate:
            run.input_of(step)  # from its lane, it would go to any worker
        if item.gate:
            item.claim = decision.new_claim()  # its permits are tied to this
        elif _start_attempt(decision, item):
            continue
        item.since = decision.now + position * 1e-6  # lanes are served in this order
        _queue(decision, item, item.gate or item.home, apart=not item.gate and _is_apart(item))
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
    if run.start is not None:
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
        item.since, state = decision.now, decision.state
        _queue(decision, item, lanes.of_code(LaneKind.TURN, state), apart=_is_apart(state))


def _queue(decision: Decision, item: Item, lane: str, *, apart: bool) -> None:
    item.lane, item.due = lane, item.deadline
    if apart:
        again = decision.now + _SUSPECT_PAUSE
        item.lane, item.due = lanes.of_suspects(lane), min(again, item.deadline or again)
    decision.run.put(item)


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
    decision: Decision, item: Item, *, queued: bool = False, anywhere: bool = False
) -> bool:
    run, step = decision.run, item.step
    if step not in run.inputs and item.kind != ITEM_KIND_INLINE:
        return False
    avoid = list(item.unfit) if item.HasField("blocked") and not anywhere else ()
    worker = decision.world.place(
        item.home,
        run.key,
        step,
        prefer=decision.state.holder,
        avoid=avoid,
        queued=queued or bool(avoid),
        suspicion=item.suspicion if _is_apart(item) else None,
    )
    if worker is None:
        return False
    item.worker, item.lane, item.since = worker, "", decision.now
    if not item.gate:
        item.claim = decision.new_claim()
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
        task.trace = trace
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
    if item.HasField("suspicion"):
        task.suspect, task.alone = True, item.suspicion.group == 1
    if item.HasField("progress"):
        task.progress.CopyFrom(item.progress)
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
        if lanes.home_of(item.lane) != item.home:
            return False
        if item.kind != ITEM_KIND_INLINE:
            decision.run.input_of(self.step)
        return _start_attempt(decision, item, queued=True, anywhere=True)


@dataclass(slots=True)
class Admit(Operation[bool]):
    """Moves an attempt on from its permit lane, now that it has its permits."""

    step: int
    claim: int

    def wants(self) -> Wanted:
        return Wanted(steps={self.step})

    def apply(self, decision: Decision) -> bool:
        item = decision.run.item(self.step)
        if item is None or item.claim != self.claim or item.lane != item.gate:
            return False
        if item.kind != ITEM_KIND_INLINE:
            decision.run.input_of(self.step)
        if not _start_attempt(decision, item, queued=True):
            item.since = decision.now
            _queue(decision, item, item.home, apart=_is_apart(item))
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
