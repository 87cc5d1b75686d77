"""Holds the operations that only read. They pass the version check, so are never stale."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from retoma.v1.history_pb2 import Event
from retoma.v1.storage_pb2 import ITEM_KIND_WAITS, Item, RunState
from retoma.v1.worker_service_pb2 import Activation
from retoma_server.core import lanes, repeats, replies, suspects, updates
from retoma_server.core.decision import Decision, Operation
from retoma_server.core.lanes import LaneKind
from retoma_server.core.run import PAGE_SIZE, TURN, NotLoaded, Wanted

# A worker is told of this much unread input at most, to find out who would read a signal.
_FEW_INPUTS = 20
_FEW_BYTES = 256 * 1024
# A query carries this much unread input at most, unless that is one input.
_QUESTION_BYTES = 16 * 1024 * 1024


@dataclass(slots=True)
class Inspect(Operation[tuple[RunState, list[Item]]]):
    """Copies the header and, if items are asked for, the waits, updates and first other items."""

    most_items: int = 0

    def apply(self, decision: Decision) -> tuple[RunState, list[Item]]:
        items, steps = decision.run.items, []
        if self.most_items:
            pages = {step for step, item in items.items() if item.kind == ITEM_KIND_WAITS}
            opened = [item.step for item in replies.open_items(decision.run)]
            others = sorted(items.keys() - pages - set(opened))[: self.most_items]
            steps = sorted(pages, reverse=True) + others + opened
        return (
            RunState.FromString(decision.state.SerializeToString()),
            [Item.FromString(items[step].SerializeToString()) for step in steps],
        )


@dataclass(slots=True)
class Unread(Operation[tuple[RunState, list[Event]] | None]):
    """Copies the header and the whole inbox. It returns None if the run never had the request."""

    request_id: str = ""

    def _keys(self) -> set[str]:
        """Return the keys of the request. After a restart, the id has only that of an answer."""
        return {repeats.dedupe_key_of(self.request_id), repeats.answered_key(self.request_id)}

    def wants(self) -> Wanted:
        return Wanted(dedupe_keys=self._keys())

    def apply(self, decision: Decision) -> tuple[RunState, list[Event]] | None:
        if self.request_id and not any(map(decision.run.has_seen, sorted(self._keys()))):
            return None
        inbox = sorted(whole_inbox(decision), key=lambda event: event.number)
        return RunState.FromString(decision.state.SerializeToString()), inbox


class Standing(NamedTuple):
    """Holds a run's header, and what a worker needs to see the run as of its accepted inputs."""

    state: RunState
    # None if too much is unread.
    where: Activation | None
    # The run takes no turns, so waiting does not help.
    stalled: bool


@dataclass(slots=True)
class Backlog(Operation[Standing]):
    """Reads what a query must see: the inputs up to `accepted`, or all that there are."""

    accepted: int | None = None
    # In which `accepted` was counted. Signals that are carried into the next get new numbers.
    generation: int = 0

    def apply(self, decision: Decision) -> Standing:
        run, state = decision.run, RunState.FromString(decision.state.SerializeToString())
        last = self.accepted if state.generation == self.generation else None
        numbers = range(state.consumed + 1, (last or state.accepted) + 1)
        turn = run.item(TURN)
        stalled = turn is not None and turn.due > decision.now
        too_many = len(numbers) > PAGE_SIZE and not stalled
        if too_many or (len(numbers) > 1 and state.inbox_bytes > _QUESTION_BYTES):
            return Standing(state, None, stalled)
        if not all(number in run.inbox for number in numbers):
            raise NotLoaded(Wanted(whole=len(numbers) > 1))
        where = position(run.key, state)
        where.inputs.extend(run.inbox[number] for number in numbers)
        updates.hold_back(run, where.inputs)
        return Standing(state, where, stalled)


@dataclass(frozen=True, slots=True)
class Addressee:
    """Describes the code that would read a signal or an answer, and the type that it expects."""

    workflow: str
    lane: str
    # Empty if the run does not say.
    schema: str = ""
    holder: str = ""
    # The build to which the run is pinned.
    build: str = ""
    # Where the run stands. None if it has too much unread input to tell.
    where: Activation | None = None
    # The hook, or the number of the wait for a signal, that is being answered.
    step: int = 0
    wait: int = 0
    since: float = 0.0
    # Workers have died running its code, so it must not be replayed just to check a payload.
    is_suspect: bool = False


def addressee(
    decision: Decision, schema: str, *, step: int = 0, wait: int = 0, since: float = 0.0
) -> Addressee:
    state, where = decision.state, None
    few = state.accepted - state.consumed <= _FEW_INPUTS and state.inbox_bytes <= _FEW_BYTES
    if few or step or wait:
        where = position(decision.run.key, state)
        if few:
            where.inputs.extend(sorted(whole_inbox(decision), key=lambda event: event.number))
            updates.hold_back(decision.run, where.inputs)
    lane = lanes.of_code(LaneKind.TURN, state)
    reader = state.workflow, lane, schema, state.holder, state.build
    return Addressee(*reader, where, step, wait, since, suspects.is_suspect(state))


def position(key: bytes, state: RunState) -> Activation:
    """Describe the history from which a worker can rebuild the run's code."""
    return Activation(
        run=key,
        claim=state.claim,
        turns=state.turns,
        first_record=state.first_record,
        records=state.records,
    )


def whole_inbox(decision: Decision) -> Collection[Event]:
    inbox, state = decision.run.inbox, decision.state
    if len(inbox) < state.accepted - state.consumed:
        raise NotLoaded(Wanted(whole=True))
    return inbox.values()
