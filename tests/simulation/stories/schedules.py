"""A schedule whose time comes in the storm, and that is triggered, paused and deleted."""

from datetime import UTC, datetime

from retoma import RunExists, sleep, workflow
from retoma.v1.storage_pb2 import ScheduleState
from tests.simulation.stories.story import Story

_ID = "report"


@workflow
async def report(seconds: float) -> None:
    await sleep(seconds)


class Schedules(Story):
    code = (report,)

    async def play(self):
        dice, now = self.dice, self.witness.store.clock.now
        self._instant = now() // 60 * 60 + 60
        self._overlap = overlap = dice.choice(["allow", "allow", "skip", "replace"])
        self._triggers, self._deleted = [], False
        seconds = dice.choice([0.1, 3.0])
        schedule = await self.client.schedule(
            _ID, report, seconds, cron="* * * * *", overlap=overlap
        )
        self._in_time = now() < self._instant
        for _ in range(dice.randint(0, 3)):
            await self.pause(2)
            await self._trigger()
        self._stopped_early = now() < self._instant - 1 and dice.random() < 0.3
        if self._in_time and not self._stopped_early:
            await self.until(lambda: self._state().reached >= self._instant)
        await schedule.pause()
        self._paused_at = now()
        self._require((await schedule.describe()).paused, "was paused, and is not")
        for trigger in self._triggers:
            if trigger.done and dice.random() < 0.5:
                await trigger.repeat()
        # A firing that is still pending would be deleted with it.
        await self.until(lambda: not self._state().HasField("pending"))
        if self._state().described.started == len(self._runs()) and dice.random() < 0.3:
            await schedule.delete()
            self._deleted = True

    def check(self):
        runs = self._runs()
        for trigger in self._triggers:
            trigger.check_refusal()
            skipped = isinstance(trigger.refusal, RunExists) and self._overlap == "skip"
            self._require(trigger.done or skipped, f"refused a trigger: {trigger.refusal}")
        triggered = [run for run in runs if "triggered" in run.id]
        most = sum(trigger.done or trigger.may_linger for trigger in self._triggers)
        self._require(len(triggered) <= most, f"started {len(triggered)} runs for {most} triggers")
        if self._deleted:
            return
        described = self._state().described
        self._require(
            described.started == len(runs), f"counts {described.started} of {len(runs)} runs"
        )
        timed = {run.id: run for run in runs if run not in triggered}
        first = timed.get(f"{_ID}-{datetime.fromtimestamp(self._instant, UTC):%Y-%m-%dT%H:%M:%SZ}")
        if self._paused_at < self._instant:
            self._require(not timed, f"started {list(timed)} while it was paused")
        elif self._in_time and not self._stopped_early:
            self._require(bool(first) != bool(described.skipped), "did not fire once")
        early = first and first.created_at < self._instant
        self.witness.require(not early, "promise 3", "the schedule fired early")

    async def _trigger(self):
        known = {run.id for run in self._runs()}
        lingering = any(trigger.may_linger and not trigger.done for trigger in self._triggers)

        def has_started():
            if trigger.reply is not None:
                return bool(self.witness.state_of(trigger.reply.id))
            ids = {run.id for run in self._runs() if "triggered" in run.id}
            return trigger is self._triggers[-1] and not lingering and bool(ids - known)

        trigger = self.request(
            "a trigger", lambda client: client.get_schedule(_ID).trigger(), has_started
        )
        self._triggers.append(trigger)
        await trigger.send()

    def _state(self):
        return ScheduleState.FromString(self.witness.store.schedules._rows["default", _ID].body)

    def _runs(self):
        return [state for state in self.witness.states().values() if state.workflow == "report"]

    def _require(self, holds, problem):
        self.witness.require(holds, "promise 8", f"the schedule {problem}")
