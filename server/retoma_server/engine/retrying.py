"""Retries a run: reads its history, plans its next execution, and checks the tree below it.

Only the run itself is reopened here. Its children go on when its code asks for them again, each by
a message in the outbox, so a server's death leaves nothing half done.
"""

from collections.abc import AsyncIterator
from dataclasses import dataclass

from retoma._shared.enums import status_of
from retoma._shared.errors import InvalidArgument, Unavailable
from retoma._shared.protocol import is_closed
from retoma.v1 import history_pb2 as history
from retoma.v1.history_pb2 import Start
from retoma.v1.run_service_pb2 import ListRequest
from retoma.v1.storage_pb2 import ITEM_KIND_RESUMABLE, Item, Message, RunState
from retoma_server.core import fork, resuming
from retoma_server.core.reopening import Look, Rejoin, Reopen, Seen, TryNow
from retoma_server.core.undoing import NeedsStep
from retoma_server.engine.histories import read_history
from retoma_server.engine.runtime import Runtime
from retoma_server.store.keys import LAST_KEY
from retoma_server.store.listing import Listed

_PAGE = 500
_STOPPED = (history.STATUS_CANCELLED, history.STATUS_TERMINATED)
_OPEN = ListRequest(statuses=[history.STATUS_RUNNING, history.STATUS_BLOCKED])


@dataclass(frozen=True, slots=True)
class Order:
    """Says who wants a retry, and how. A run obeys each `dedupe_key` once."""

    dedupe_key: str
    actor: str = ""
    step: int = 0
    time_limit: float | None = None
    budget: history.Budget | None = None


async def retry(runtime: Runtime, key: bytes, order: Order) -> bool:
    """Retry a run, and return whether it needed that."""
    seen = await runtime.apply(key, Look([order.dedupe_key]))
    retries = seen.state.retries
    while not seen.is_repeat:
        state = seen.state
        if state.retries != retries or state.status == history.STATUS_COMPLETED:
            return False  # another call came first
        if not is_closed(state.status):
            return await _retry_open(runtime, key, state, order)
        if state.status in _STOPPED and not order.step:
            raise InvalidArgument(
                f"run {state.id!r} was {status_of(state.status)}, and did not fail: to take it on "
                "all the same, say at which step"
            )
        if not await _has_its_id(runtime, key, state):
            raise InvalidArgument(f"run {state.id!r} has been started afresh since this execution")
        try:
            reopen = await _prepare(runtime, key, seen, order.step)
        except NeedsStep as refusal:
            raise InvalidArgument(str(refusal)) from None  # the class that clients know
        reopen.start.actor, reopen.dedupe_key, reopen.time_limit = (
            order.actor,
            order.dedupe_key,
            order.time_limit,
        )
        reopen.budget = order.budget
        if await runtime.apply(key, reopen, size=_size(reopen)):
            return True
        seen = await runtime.apply(key, Look([order.dedupe_key]))
    return True


async def resume_child(runtime: Runtime, message: Message) -> None:
    """Have a child go on for its retried parent, or tell that parent its outcome again."""
    key = message.target
    while (seen := await runtime.apply(key, Look())).state.parent_retries < message.retries:
        state, closed = seen.state, None
        _require_not_stopping(state)
        if is_closed(state.status):
            if state.status != history.STATUS_COMPLETED and not message.resume.as_it_is:
                if not await _has_its_id(runtime, key, state):
                    raise InvalidArgument(f"child {state.id!r} has been started afresh meanwhile")
                reopen = await _prepare(runtime, key, seen, 0, check_children=False)
                reopen.parent = message
                await runtime.apply(key, reopen, size=_size(reopen))
                continue
            [last] = await read_history(runtime.store.runs, key, state.records - 1, state.records)
            closed = last.events[-1]
        await runtime.apply(key, Rejoin(state.records, message.retries, closed))


async def children_of(
    runtime: Runtime, namespace: str, parent: bytes, request: ListRequest
) -> AsyncIterator[Listed]:
    """Yield a run's children, newest first."""
    before = LAST_KEY
    while page := await runtime.store.runs.search(namespace, request, parent, before, _PAGE):
        for child in page:
            yield child
        if len(page) < _PAGE:
            return
        before = page[-1].key


async def _retry_open(runtime: Runtime, key: bytes, state: RunState, order: Order) -> bool:
    """Try now whatever is blocked in an open run, or below it."""
    if state.cancel.reason == history.REASON_DEADLINE and state.status != history.STATUS_BLOCKED:
        _require_not_stopping(state)
    if state.status == history.STATUS_BLOCKED and (order.step or order.time_limit is not None):
        raise InvalidArgument(
            f"run {state.id!r} is blocked and has not ended, so it keeps its steps and its "
            "deadline: retry it as it is, or terminate it and then retry it with a step"
        )
    if order.budget is not None:
        raise InvalidArgument(
            f"run {state.id!r} has not ended, so it keeps its budget: answer its request for more, "
            "or terminate it and then retry it with a step and a budget"
        )
    tried, runs = False, [key]
    for each in runs:
        tried |= await runtime.apply(each, TryNow(order.dedupe_key))
        below = children_of(runtime, state.namespace, each, _OPEN)
        runs += [child.key async for child in below if child.state.depth]
    return tried


async def _prepare(
    runtime: Runtime, key: bytes, seen: Seen, step: int, *, check_children: bool = True
) -> Reopen:
    """Plan a run's next execution. Raises if it, or a child that it needs, cannot go on."""
    state = seen.state
    records = await read_history(runtime.store.runs, key, state.first_record, state.records)
    plan = resuming.plan(key, state, records, step, runtime.clock.now() - runtime.keys_last)
    start = Start(
        id=state.id,
        workflow=state.workflow,
        queue=state.queue,
        seed=records[0].events[0].start.seed,
        parent_id=state.parent_id,
        namespace=state.namespace,
        trace=state.trace,
        tracestate=state.tracestate,
        baggage=state.baggage,
    )
    wanted, items = {event.digest: event for event in plan.fork.resumed}, []
    if wanted:
        async for child in children_of(runtime, state.namespace, key, ListRequest()):
            if (asked := wanted.pop(child.state.key_base, None)) is None:
                continue
            # Whoever retried a child by itself has chosen where it goes on.
            is_afresh = asked.step >= plan.afresh_from and child.state.rerun_at <= state.closed_at
            as_it_is = asked.options.detached
            if not check_children or await _goes_on(runtime, child, is_afresh, as_it_is):
                item = Item(step=asked.step, kind=ITEM_KIND_RESUMABLE, options=asked.options)
                item.child, item.run_id, item.key = child.key, child.state.id, asked.digest.hex()
                items.append(item)
    fork.carry_over(start, records, plan.fork)
    return Reopen(seen.version, start, plan.inputs, items, plan.resets, step, plan.sends)


async def _goes_on(runtime: Runtime, child: Listed, is_afresh: bool, as_it_is: bool) -> bool:
    """Return whether a child goes on. Otherwise a new one starts in its place."""
    state = child.state
    if not is_closed(state.status):
        if not as_it_is:
            _require_not_stopping(state)
        return True
    if is_afresh or as_it_is or state.status == history.STATUS_COMPLETED:
        return not is_afresh
    if not await _has_its_id(runtime, child.key, state):
        return False
    try:
        await _prepare(runtime, child.key, Seen(state, 0, frozenset()), 0)
    except NeedsStep as refusal:
        raise NeedsStep(
            f"{refusal}. Then retry its parent {state.parent_id!r}; or retry that with "
            f"step={state.parent_step} to start the child afresh"
        ) from None
    return True


async def _has_its_id(runtime: Runtime, key: bytes, state: RunState) -> bool:
    found = await runtime.store.runs.find(state.namespace, state.id)
    return found is not None and found.key == key


def _require_not_stopping(state: RunState) -> None:
    if state.cancel_stage and not is_closed(state.status):
        raise Unavailable(f"run {state.id!r} is still cleaning up: try again once it has ended")


def _size(reopen: Reopen) -> int:
    return reopen.start.ByteSize() + sum(event.ByteSize() for event in reopen.inputs)
