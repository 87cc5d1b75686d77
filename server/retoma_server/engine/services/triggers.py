"""Carries out reactions, which start and cancel runs for events. Any server may take any."""

import asyncio
from collections.abc import Collection
from itertools import zip_longest
from math import inf
from weakref import WeakValueDictionary

from retoma._shared.errors import RunNotFound, Unavailable
from retoma.v1.triggers_pb2 import REACTION_STATE_PENDING, VERB_CANCEL, ReactionPlan
from retoma_server.core import reactions
from retoma_server.core.events import Published
from retoma_server.core.reactions import Pending, Skip, Wait
from retoma_server.core.reopening import Look
from retoma_server.core.run import Changes, Run
from retoma_server.engine.catalog import WORKFLOW
from retoma_server.engine.heartbeat import Heartbeat
from retoma_server.engine.runtime import Runtime
from retoma_server.engine.service import Occasion, Service
from retoma_server.engine.tasks import log
from retoma_server.store import keys
from retoma_server.store.reactions import ReactionRow, Subject

_AT_ONCE = 100
_PAGE = 50
# A subject that fails is put off, so that it holds up no other: for longer if the fault may last.
_PAUSE_AFTER_OUTAGE, _PAUSE_AFTER_FAILURE = 1.0, 10.0
_ALL = 2**63 - 1


class Triggers(Service):
    """Starts and cancels the runs of new events, and of those that were put off or left."""

    def __init__(self, runtime: Runtime, heartbeat: Heartbeat) -> None:
        self._runtime = runtime
        self._heartbeat = heartbeat
        self._store = runtime.store
        self._clock = runtime.clock
        self._alarm: asyncio.TimerHandle | None = None
        # Only saves work: it is the commit that keeps a reaction from acting twice.
        self._busy = WeakValueDictionary[Subject, asyncio.Lock]()
        self._refreshing = asyncio.Lock()
        # How many refreshes have begun, and which was the last to succeed.
        self._begun = self._refreshed = 0

    def start(self) -> None:
        tasks = self._runtime.tasks
        self._look_soon = tasks.when(self._look)
        tasks.every(2 * self._runtime.config.heartbeat, self._remind)

    def on_commit(self, run: Run, changes: Changes) -> None:
        if not (run.closed and changes.records):
            return
        state, runtime = run.state, self._runtime
        known = runtime.catalog.get(state.namespace, WORKFLOW, state.workflow)
        if known is not None and any(it.restart for it in known.triggers):
            # A restart may be waiting for this.
            subject = Subject(state.namespace, state.workflow, state.id)
            runtime.tasks.spawn(self.carry_out([subject]))

    def rescan(self, occasion: Occasion) -> None:
        if occasion is Occasion.TIME_SKIPPED:
            self._look_soon()

    async def next_due(self) -> float:
        store = self._store.reactions
        for due, subject in await store.soonest(_ALL):
            # Time alone does nothing for a restart that waits: it follows the end of its run.
            for first in await store.pending(subject, 1):
                if not reactions.waits_for_run(pending_of(first), due):
                    return due
        return inf

    async def _remind(self) -> None:
        self._look_soon()

    # What the API calls

    async def refresh(self) -> None:
        """Make the catalog at least as new as this call. Callers who come together share a read."""
        asked_after = self._begun
        async with self._refreshing:
            if self._refreshed <= asked_after:
                self._begun += 1
                await self._heartbeat.refresh(definitions=True)
                self._refreshed = self._begun

    async def carry_out(self, subjects: Collection[Subject]) -> None:
        """Do what can be done now for these subjects. What fails is left for a later look."""
        if subjects and any(
            await asyncio.gather(*map(self._attend, subjects), return_exceptions=True)
        ):
            self._look_soon()

    async def finish(self, namespace: str, published: Published) -> None:
        """Carry out what is still pending of an event, for a repeat of its call."""
        if self._runtime.catalog.triggers.on(namespace, published.event.name):
            rows = await self._store.reactions.of_events([published.id])
            pending = {it.subject: None for it in rows if it.state == REACTION_STATE_PENDING}
            await self.carry_out(pending)

    # Carrying out

    async def _look(self) -> None:
        while True:
            soonest, now = await self._store.reactions.soonest(_AT_ONCE), self._clock.now()
            if not (due := {subject: None for at, subject in soonest if at <= now}):
                break
            for result in await asyncio.gather(*map(self._attend, due), return_exceptions=True):
                if isinstance(result, BaseException):
                    raise result
        if self._alarm is not None:
            self._alarm.cancel()
        if soonest:
            delay = soonest[0][0] - now
            self._alarm = asyncio.get_running_loop().call_later(delay, self._look_soon)

    async def _attend(self, subject: Subject) -> bool:
        """Take a subject's reactions in order, and return whether some had to be put off."""
        async with self._busy.setdefault(subject, asyncio.Lock()):
            try:
                return await self._take_all(subject)
            except Unavailable:
                pause = _PAUSE_AFTER_OUTAGE
            except Exception:
                log.exception("a trigger could not act", **subject._asdict())
                pause = _PAUSE_AFTER_FAILURE
            await self._store.reactions.postpone(subject, _ALL, self._clock.now() + pause)
            return True

    async def _take_all(self, subject: Subject) -> bool:
        while True:
            # The time is read first, so that no event from before a debounce's end is overlooked.
            now = self._clock.now()
            rows = await self._store.reactions.pending(subject, _PAGE)
            is_all, line = len(rows) < _PAGE, list(map(pending_of, rows))
            # The last of a full page is left for the next, which shows what follows it.
            for first, second in zip_longest(line if is_all else line[:-1], line[1:]):
                outcome = await self._take(subject, first, second, now)
                if isinstance(outcome, Wait):
                    if not is_all or any(row.due != outcome.until for row in rows):
                        last = rows[-1].number if is_all else _ALL
                        await self._store.reactions.postpone(subject, last, outcome.until)
                    return True
                if not outcome:
                    break
            else:
                if is_all:
                    return False

    async def _take(
        self, subject: Subject, first: Pending, second: Pending | None, now: float
    ) -> Wait | bool:
        """Settle the first in line. Returns False if the line must be read again."""
        outcome: Skip | Wait | bool | None = reactions.debounced(first, second, now)
        try:
            if second and reactions.is_weaker(second, first) and await self._drop(subject, second):
                return False
            if outcome is None and first.plan.reaction.verb == VERB_CANCEL:
                outcome = await self._cancel(subject, first)
            elif outcome is None:
                outcome = await self._start(subject, first, second, now)
        except RunNotFound:  # it has just been deleted
            return False
        if isinstance(outcome, Skip):
            return await self._skip(first, outcome)
        self._runtime.metrics.reactions.labels("done").inc(outcome is True)
        return outcome

    async def _skip(self, pending: Pending, why: Skip) -> bool:
        pending.plan.reaction.reason = why.reason
        skipped = await self._store.reactions.skip(pending.id, pending.plan.SerializeToString())
        self._runtime.metrics.reactions.labels("skipped").inc(skipped)
        return skipped

    async def _drop(self, subject: Subject, start: Pending) -> bool:
        """Skip a start out of its turn if it would start nothing, so that it replaces no other."""
        if (found := await self._store.runs.find(subject.namespace, subject.run_id)) is None:
            return False
        holder = await self._runtime.apply(found.key, Look())
        obstacle = reactions.held_by(holder.state, start, None, self._clock.now())
        if isinstance(obstacle, Skip):
            await self._skip(start, obstacle)
        return isinstance(obstacle, Skip)

    async def _cancel(self, subject: Subject, pending: Pending) -> Skip | bool:
        if (found := await self._store.runs.find(subject.namespace, subject.run_id)) is None:
            return Skip("no run has this id")
        return await self._runtime.apply(found.key, reactions.CancelRun(pending))

    async def _start(
        self, subject: Subject, first: Pending, second: Pending | None, now: float
    ) -> Skip | Wait | bool:
        runtime, ended = self._runtime, None
        if found := await self._store.runs.find(subject.namespace, subject.run_id):
            ended = await runtime.apply(found.key, Look())
            if (obstacle := reactions.held_by(ended.state, first, second, now)) is not None:
                return obstacle
        if (published := await self._store.events.get(first.event)) is None:
            return False  # it has just been erased
        last = ended.state if ended else None
        create = reactions.StartRun.of(first, subject.namespace, published.event.payload, last)
        if found and ended:
            create.take_over(found.key, ended.state, ended.version or -1)
        key = keys.new_key(create.not_before)
        return await runtime.apply(key, create, size=create.start.ByteSize())


def pending_of(row: ReactionRow) -> Pending:
    return Pending(row.id, row.event, row.at, ReactionPlan.FromString(row.body))
