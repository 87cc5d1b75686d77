"""Serves the Describe, History and List calls, which read runs and change nothing."""

from collections.abc import Mapping

from retoma._shared.errors import InvalidArgument, RunNotFound
from retoma._shared.priorities import DEFAULT_PRIORITY
from retoma._shared.protocol import is_closed
from retoma.v1 import history_pb2 as history
from retoma.v1 import storage_pb2 as stored
from retoma.v1.history_pb2 import Record
from retoma.v1.run_service_pb2 import (
    HistoryPage,
    HistoryRequest,
    ListRequest,
    PendingStep,
    RunDescription,
    RunPage,
    RunRequest,
    RunSummary,
)
from retoma_server.api import executions
from retoma_server.api.caller import Caller
from retoma_server.api.checks import Checks
from retoma_server.api.explain import explain, first_unserved
from retoma_server.api.holdups import NOT_ALL_CHECKED, has_children, hold_ups
from retoma_server.api.outstanding import add_outstanding
from retoma_server.api.usage import budgets_over, usage_below
from retoma_server.core import replies
from retoma_server.core.reading import Inspect
from retoma_server.engine.engine import Engine
from retoma_server.engine.histories import find_execution
from retoma_server.store.base import FEW_ITEMS
from retoma_server.store.keys import LAST_KEY
from retoma_server.store.listing import Listed

_LARGEST_PAGE = 1000
_COMMAND_OF = {
    stored.ITEM_KIND_ACTIVITY: history.KIND_ACTIVITY,
    stored.ITEM_KIND_INLINE: history.KIND_INLINE,
    stored.ITEM_KIND_TIMER: history.KIND_TIMER,
    stored.ITEM_KIND_CHILD: history.KIND_CHILD,
    stored.ITEM_KIND_HOOK: history.KIND_HOOK,
    stored.ITEM_KIND_WAIT_EVENT: history.KIND_WAIT_EVENT,
    stored.ITEM_KIND_SEND: history.KIND_SEND_SIGNAL,
}


class Reading:
    """Builds the description of a run, pages of its history, and pages of matching runs."""

    def __init__(self, engine: Engine, checks: Checks) -> None:
        self._engine = engine
        self._checks = checks
        self._runs = engine.store.runs

    async def describe(self, caller: Caller, request: RunRequest) -> RunDescription:
        engine = self._engine
        key, _, labels = await self._get(caller, request)
        state, items = await engine.apply(key, Inspect(FEW_ITEMS))
        items = [item for item in items if item.kind != stored.ITEM_KIND_RESUMABLE]
        description = RunDescription(
            run=summary(state, labels),
            pending=[_pending(item) for item in items if item.step > 0],
            waits=[wait for item in items for wait in item.waits],
            updates=[replies.describe(state.id, it).described for it in items if it.stage],
            records=state.records,
            now=engine.clock.now(),
            execution=key.hex(),
            generation=state.generation,
            first_record=state.first_record,
            chunks=state.chunks,
            executions=state.earlier + 1,
            skips_cleanup=bool(state.unfit),
            usage=await usage_below(engine, key, state),
            budgets=await budgets_over(engine, state, items),
        )
        for body in await self._runs.history(key, state.first_record, state.first_record + 1):
            description.args.extend(Record.FromString(body).events[0].start.args)
        if is_closed(state.status):
            outcome = await engine.outcomes.read(key, state)
            if outcome.HasField("failure"):
                description.failure.CopyFrom(outcome.failure)
            else:
                description.result.CopyFrom(outcome.result)
        description.explanation = explain(engine, state, items, description.failure)
        description.unserved = bool(first_unserved(engine, items))
        if has_children(state, items):
            await self._add_hold_ups(description, key, state)
        return description

    async def _add_hold_ups(
        self, description: RunDescription, key: bytes, state: stored.RunState
    ) -> None:
        found, is_whole = await hold_ups(self._engine, key, state)
        description.held_up_by.extend(found)
        description.partly_checked = not is_whole
        # A blocked run's own reason is what to mend first, and may end in a user's words.
        if state.status != history.STATUS_BLOCKED and (found or not is_whole):
            description.explanation += f" {found[0].explanation if found else NOT_ALL_CHECKED}"

    async def history(self, caller: Caller, request: HistoryRequest) -> HistoryPage:
        key, state, _ = await self._get(caller, RunRequest(id=request.id))
        if request.execution and request.execution != state.earlier + 1:
            found = await find_execution(self._runs, key, state, request.execution)
            key, state = (
                found.run,
                stored.RunState(
                    first_record=found.first_record, records=found.records, closed_at=1
                ),
            )
        start = request.start if request.HasField("start") else state.first_record
        start = min(max(start, 0), state.records)
        end = min(start + page_size(request.page_size, _LARGEST_PAGE), state.records)
        bodies = await self._runs.history(key, start, end)
        following = start + len(bodies)
        if not bodies:
            following = await self._after_gap(key, start, state) if start < end else end
        page = HistoryPage(
            records=map(Record.FromString, bodies),
            next=following,
            more=following < state.records,
            execution=key.hex(),
        )
        if request.outstanding and not page.more and not state.closed_at:
            await add_outstanding(self._engine, key, state.generation, page)
        return page

    async def list(self, caller: Caller, request: ListRequest) -> RunPage:
        checks = self._checks
        checks.optional_name(request.workflow, "the workflow's name")
        checks.labels(request.labels)
        checks.seconds(request.created_after, "created_after")
        checks.seconds(request.created_before, "created_before")
        try:
            before = bytes.fromhex(request.page_token) or LAST_KEY
        except ValueError:
            raise InvalidArgument("the page token is not one that a listing returned") from None
        of_parent = RunRequest(id=request.parent_id)
        parent = (await self._get(caller, of_parent)).key if request.parent_id else None
        size = page_size(request.page_size, 100)
        rows = await self._runs.search(caller.namespace, request, parent, before, size + 1)
        return RunPage(
            runs=[summary(row.state, row.labels) for row in rows[:size]],
            next_page_token=rows[size - 1].key.hex() if len(rows) > size else "",
        )

    async def _after_gap(self, key: bytes, missing: int, state: stored.RunState) -> int:
        """Find the next record that retention has left. It trims old generations from the front."""
        kept = state.first_record if missing < state.first_record else state.records
        while kept - missing > 1:
            middle = (missing + kept) // 2
            if await self._runs.history(key, middle, middle + 1):
                kept = middle
            else:
                missing = middle
        return kept

    async def _get(self, caller: Caller, request: RunRequest) -> Listed:
        engine, run_id = self._engine, self._checks.name(request.id, "the run's id")
        latest = await engine.find(caller.namespace, run_id)
        key = await executions.key_of(engine, caller.namespace, request, latest)
        if (listed := await self._runs.get(key)) is None:
            engine.cache.drop(key)
            raise RunNotFound(f"run {run_id!r} has been deleted")
        return listed


def summary(state: stored.RunState, labels: Mapping[str, str]) -> RunSummary:
    reason = state.cancel if state.HasField("cancel") else state.blocked
    return RunSummary(
        id=state.id,
        workflow=state.workflow,
        queue=state.queue,
        status=state.status,
        created_at=state.created_at,
        closed_at=state.closed_at,
        deadline=state.deadline,
        labels=labels,
        parent_id=state.parent_id,
        build=state.build,
        priority=state.priority or DEFAULT_PRIORITY,
        fairness_key=state.fairness_key,
        reason=reason if reason.message else None,
    )


def _pending(item: stored.Item) -> PendingStep:
    state = "waiting"
    if item.parked:
        state = "blocked"
    elif item.home:
        state = "running" if item.worker else "queued" if item.lane else "retrying"
    return PendingStep(
        step=item.step,
        kind=_COMMAND_OF[item.kind],
        name=item.name,
        state=state,
        attempt=item.attempt,
        since=item.since,
        due=item.due,
        deadline=item.deadline,
        worker=item.worker,
        last_failure=item.last_failure if item.HasField("last_failure") else None,
        progress=item.progress if item.HasField("progress") else None,
        run_id=item.run_id,
        options=item.options,
    )


def page_size(asked: int, default: int) -> int:
    if asked < 0:
        raise InvalidArgument(f"the page size is {asked}: give one from 1 to {_LARGEST_PAGE:,}")
    return min(asked or default, _LARGEST_PAGE)
