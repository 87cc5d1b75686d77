"""Changes and fires schedules. Every server tries, and a row's version decides among them."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from math import inf

from retoma._shared.errors import RunNotFound, ScheduleNotFound, Unavailable
from retoma.v1.storage_pb2 import Hints, ScheduleState
from retoma_server.core import schedules
from retoma_server.engine.catalog import WORKFLOW
from retoma_server.engine.jobs import Job
from retoma_server.engine.runtime import Runtime
from retoma_server.engine.service import Occasion, Service
from retoma_server.engine.tasks import log
from retoma_server.store import keys
from retoma_server.store.schedules import ScheduleRow

_AT_ONCE = 20
# An alarm and hints keep a server on time. It looks this often in case a hint was lost.
_LOOK_HEARTBEATS = 5
# A schedule that cannot be fired is put off for this long, so that it holds up no other.
_PAUSE_AFTER_FAILURE = 30.0


@dataclass(slots=True)
class _Copy:
    """Holds a schedule as it was read, or as it was last written from here."""

    namespace: str
    id: str
    state: ScheduleState
    version: bytes | None = None


class Scheduler(Service):
    """Edits schedules for the API, and starts their runs when they are due."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._store = runtime.store
        self._clock = runtime.clock
        self._committer = runtime.committer
        self._catalog = runtime.catalog
        self._hints = runtime.hints
        self._alarm: asyncio.TimerHandle | None = None

    def start(self) -> None:
        tasks = self._runtime.tasks
        self._look_soon = tasks.when(self._look)
        tasks.every(_LOOK_HEARTBEATS * self._runtime.config.heartbeat, self._remind)

    def rescan(self, occasion: Occasion) -> None:
        if occasion is Occasion.TIME_SKIPPED:
            self._look_soon()

    def on_hint(self, hints: Hints) -> None:
        if hints.schedules:
            self._look_soon()

    async def next_due(self) -> float:
        soonest = await self._store.schedules.soonest(1)
        return soonest[0][0] if soonest else inf

    async def _remind(self) -> None:
        self._look_soon()

    # What the API calls

    async def read(self, namespace: str, schedule_id: str) -> ScheduleState:
        return (await self._load(namespace, schedule_id)).state

    async def change(
        self,
        namespace: str,
        schedule_id: str,
        edit: Callable[[ScheduleState], None],
        *,
        create: bool = False,
    ) -> ScheduleState:
        while True:
            copy = await self._load(namespace, schedule_id, create=create)
            before = ScheduleState()
            before.CopyFrom(copy.state)
            edit(copy.state)
            if copy.state == before:
                return before
            if await self._save(copy):
                self._announce()
                return copy.state

    async def trigger(self, namespace: str, schedule_id: str, run_id: str, actor: str) -> bool:
        """Fire a schedule now. Returns False if an earlier call has started that run."""
        while True:
            copy = await self._load(namespace, schedule_id)
            if copy.state.HasField("pending"):
                await self._carry_out(copy)
            elif await self._store.runs.find(namespace, run_id) is not None:
                return False
            else:
                is_open = await self._last_is_open(copy)
                now = self._clock.now()
                schedules.trigger(copy.state, run_id, actor, now, last_is_open=is_open)
                if await self._save(copy):
                    await self._carry_out(copy)
                    self._announce()
                    return True

    # Firing

    async def _look(self) -> None:
        while True:
            soonest, now = await self._store.schedules.soonest(_AT_ONCE), self._clock.now()
            if not soonest or soonest[0][0] > now:
                break
            work = [self._attend(namespace, name) for due, namespace, name in soonest if due <= now]
            for result in await asyncio.gather(*work, return_exceptions=True):
                if result is not None:
                    raise result
        if self._alarm is not None:
            self._alarm.cancel()
        if soonest:
            delay = soonest[0][0] - now
            self._alarm = asyncio.get_running_loop().call_later(delay, self._look_soon)

    async def _attend(self, namespace: str, schedule_id: str) -> None:
        row, now = await self._store.schedules.get(namespace, schedule_id), self._clock.now()
        if row is None or row.due is None or row.due > now:
            return
        try:
            copy = _copy_of(row)
            if not copy.state.HasField("pending"):
                schedules.come_due(copy.state, now, last_is_open=await self._last_is_open(copy))
                if not await self._save(copy):
                    return
            if copy.state.HasField("pending"):
                await self._carry_out(copy)
        except Unavailable:
            raise
        except Exception:
            log.exception("a schedule could not fire", namespace=namespace, schedule=schedule_id)
            later = row._replace(due=now + _PAUSE_AFTER_FAILURE)
            await self._store.schedules.put(later, row.version)

    async def _carry_out(self, copy: _Copy) -> None:
        """Start the pending firing's run, after cancelling any that it replaces.

        Repeats are safe.
        """
        namespace, state = copy.namespace, copy.state
        replaced = state.pending.replaces
        if replaced and (found := await self._store.runs.find(namespace, replaced)):
            with suppress(RunNotFound):
                await self._committer.apply(Job(found.key, schedules.cancel_of(state)))
        known = self._catalog.get(namespace, WORKFLOW, state.described.schedule.workflow)
        create = schedules.create_of(state, namespace, "default" if known is None else known.queue)
        key = keys.new_key(self._clock.now())
        await self._committer.apply(Job(key, create, size=create.start.ByteSize()))
        state.ClearField("pending")
        await self._save(copy)

    async def _last_is_open(self, copy: _Copy) -> bool:
        runs, last = self._store.runs, copy.state.described.last_run_id
        if not last or (found := await runs.find(copy.namespace, last)) is None:
            return False
        listed = await runs.get(found.key)
        return listed is not None and not listed.state.closed_at

    async def _load(self, namespace: str, schedule_id: str, *, create: bool = False) -> _Copy:
        if (row := await self._store.schedules.get(namespace, schedule_id)) is not None:
            return _copy_of(row)
        if create:
            return _Copy(namespace, schedule_id, ScheduleState())
        raise ScheduleNotFound(
            f"no schedule has the id {schedule_id!r}: `retoma schedule list` lists those there are"
        )

    async def _save(self, copy: _Copy) -> bool:
        version, body = keys.new_key(self._clock.now()), copy.state.SerializeToString()
        row = ScheduleRow(copy.namespace, copy.id, version, schedules.due(copy.state), body)
        if saved := await self._store.schedules.put(row, copy.version):
            copy.version = version
        return saved

    def _announce(self) -> None:
        self._look_soon()
        self._hints.send(Hints(schedules=True))


def _copy_of(row: ScheduleRow) -> _Copy:
    return _Copy(row.namespace, row.id, ScheduleState.FromString(row.body), row.version)
