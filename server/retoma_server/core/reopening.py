"""Takes on a run that has ended or is blocked, and joins a retried parent with its children."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from retoma._shared import amounts
from retoma._shared.errors import RunClosed
from retoma.v1 import storage_pb2 as stored
from retoma.v1.history_pb2 import (
    STATUS_BLOCKED,
    STATUS_RUNNING,
    Budget,
    Chunk,
    Event,
    Execution,
    Start,
)
from retoma_server.core import (
    blocking,
    budgets,
    ending,
    placement,
    retry_spans,
    starting,
    steps,
    streams,
)
from retoma_server.core.decision import Decision, Operation
from retoma_server.core.run import TURN, Wanted

# All that an ended execution's header says of it, and the next must not inherit.
_OF_AN_EXECUTION = (
    "abandon_after",
    "blocked",
    "blocked_step",
    "cancel",
    "cancel_stage",
    "cleanup_until",
    "closed_at",
    "deadline",
    "expiry",
    "shielded",
    "suspicion",
)


class Seen(NamedTuple):
    """Holds a run's header and version, and those of the dedupe keys asked for that it has."""

    state: stored.RunState
    version: int
    dedupe_keys: frozenset[str]
    is_replaced: bool = False

    @property
    def is_repeat(self) -> bool:
        return bool(self.dedupe_keys)


@dataclass(slots=True)
class Look(Operation[Seen]):
    """Reads what a decision that takes I/O must begin from."""

    dedupe_keys: Collection[str] = ()

    def wants(self) -> Wanted:
        return Wanted(dedupe_keys=set(self.dedupe_keys))

    def apply(self, decision: Decision) -> Seen:
        run, state = decision.run, stored.RunState.FromString(decision.state.SerializeToString())
        version = 0 if run.changes is not None else run.version
        seen = frozenset(filter(run.has_seen, self.dedupe_keys))
        return Seen(state, version, seen, run.is_replaced)


@dataclass(slots=True)
class Join(Operation[None]):
    """Notes that a call has found the run open, so that its repeat is for this execution too."""

    # The first moves on with the run's id, and the second stays with this execution.
    lasting_key: str
    own_key: str

    def wants(self) -> Wanted:
        return Wanted(dedupe_keys={self.lasting_key, self.own_key})

    def apply(self, decision: Decision) -> None:
        run = decision.run
        if run.has_seen(self.lasting_key) or run.has_seen(self.own_key):
            return
        if run.closed:
            raise RunClosed(f"run {run.state.id!r} has ended")
        run.remember(self.lasting_key)
        run.remember(self.own_key)


@dataclass(slots=True)
class Reopen(Operation[bool]):
    """Begins the next execution of an ended run. It returns False if the run has changed since."""

    version: int
    start: Start
    inputs: Sequence[Event]
    children: Sequence[stored.Item]
    # They withdraw what the steps that run again had emitted.
    resets: Sequence[Chunk] = ()
    # The `step=` of the retry.
    step: int = 0
    sends: retry_spans.Sends = field(default_factory=retry_spans.Sends)
    dedupe_key: str = ""
    # Its time limit; or what its parent, which was retried, gives it.
    time_limit: float | None = None
    parent: stored.Message | None = None
    # New limits for its own budget.
    budget: Budget | None = None

    def apply(self, decision: Decision) -> bool:
        run, state, now = decision.run, decision.state, decision.now
        if run.version != self.version or run.changes is not None or not run.closed:
            return False
        run.change()
        retry_spans.begin(run, now, self.step, self.sends)
        time_limit = self.time_limit
        if time_limit is None and state.deadline:
            time_limit = state.time_limit or state.deadline - state.created_at
        for name in _OF_AN_EXECUTION:
            state.ClearField(name)  # type: ignore[arg-type]
        if self.parent is not None:
            state.parent_retries, state.deadline = self.parent.retries, self.parent.resume.deadline
            if state.deadline:
                state.expiry.CopyFrom(self.parent.resume.expiry)
        elif time_limit is not None:
            state.deadline = now + time_limit
            state.expiry.CopyFrom(steps.expiry("deadline", time_limit, state.id))
        state.time_limit = state.deadline and state.deadline - now
        state.previous.CopyFrom(
            Execution(run=run.key, first_record=state.first_record, records=state.records)
        )
        state.earlier, state.retries, state.rerun_at = state.earlier + 1, state.retries + 1, now
        state.status, state.resumable_until = STATUS_RUNNING, 0
        self._keep_spending(decision)
        starting.begin_again(decision, self.start)
        starting.await_first_turn(decision, self.inputs)
        streams.add_resets(decision, self.resets)
        for child in self.children:
            run.put(stored.Item.FromString(child.SerializeToString()))
            state.resumable_until = max(state.resumable_until, child.step)
        if self.dedupe_key:
            run.remember(self.dedupe_key)
        return True

    def _keep_spending(self, decision: Decision) -> None:
        """Go on under the same budgets, and tell the code of what its reused results leave out."""
        state, own = decision.state, self.budget
        if self.parent is not None:
            state.ClearField("budgets")
            state.budgets.extend(self.parent.resume.budgets)
            own = self.parent.resume.budget if self.parent.resume.HasField("budget") else None
        if own is not None or state.HasField("budget"):
            given = own or Budget.FromString(state.budget.SerializeToString())
            budgets.open_own(decision, given, is_afresh=self.budget is not None)
        if state.budgets:
            decision.run.spending.count_detached(1)
        state.ClearField("untold")
        if (told := starting.told_at_first(self.start, self.inputs)) != state.spent:
            state.untold.CopyFrom(state.spent)
            amounts.add(state.untold, told, -1)


@dataclass(slots=True)
class Rejoin(Operation[bool]):
    """Has a child answer to its parent's new execution. It returns False if it has moved on."""

    records: int
    parent_retries: int
    # Its closing note, if it has ended.
    closed: Event | None

    def apply(self, decision: Decision) -> bool:
        run, state, closed = decision.run, decision.state, self.closed
        if closed is None and (run.closed or state.cancel_stage):
            return False
        if closed is not None and state.records != self.records:
            return False
        run.change()
        state.parent_retries = max(state.parent_retries, self.parent_retries)
        if closed is not None and closed.HasField("failure"):
            ending.tell_parent(decision, None, closed.failure)
        elif closed is not None:
            ending.tell_parent(decision, closed.payload, None)
        return True


@dataclass(slots=True)
class TryNow(Operation[bool]):
    """Tries at once all that blocks a run, with fresh attempts. It returns whether anything did."""

    dedupe_key: str

    def wants(self) -> Wanted:
        return Wanted(dedupe_keys={self.dedupe_key}, whole=True)

    def apply(self, decision: Decision) -> bool:
        run, state = decision.run, decision.state
        if run.has_seen(self.dedupe_key):
            return True
        stuck = [
            it for it in run.all_items() if it.HasField("blocked") and not (it.worker or it.lane)
        ]
        if run.closed or not (stuck or state.status == STATUS_BLOCKED):
            return False
        run.remember(self.dedupe_key)
        for item in stuck:
            if item.parked:
                item.parked, item.excused = False, item.attempt
            item.ClearField("blocked")
            item.ClearField("unfit")
            item.due = item.deadline
            run.put(item)
            decision.offers.append(item.step)
        turn = run.item(TURN)
        if not state.unfit:
            blocking.unblock(decision)
        elif turn is not None and not (turn.worker or turn.lane):
            placement.offer_turn(decision, turn)
        return True
