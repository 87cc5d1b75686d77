"""Runs that end at about their deadline, whose callers must be told how they really ended."""

import asyncio

from retoma import DeadlineExceeded, RunCancelled, activity, workflow
from retoma.v1 import history_pb2 as history
from tests.simulation.stories.story import Story

_BUDGET = 1.0
# How long a fault's effects may last: a server notices an outage's end at its next heartbeat.
_RECOVERY = 1.0


@activity
async def idle(seconds: float) -> None:
    await asyncio.sleep(seconds)


@workflow
async def hurry(seconds: float) -> str:
    await idle(seconds)
    return "in time"


class Deadlines(Story):
    code = (hurry, idle)

    async def play(self):
        self._told = {}
        await asyncio.gather(*(self._execute(f"hurry-{number}") for number in range(4)))

    def check(self):
        for run_id, (told, undisturbed) in self._told.items():
            status = getattr(self.witness.state_of(run_id), "status", None)
            agree = status == told or (told == history.STATUS_TIMED_OUT and not undisturbed)
            told, status = (it and history.Status.Name(it) for it in (told, status))
            problem = f"the caller of {run_id} was told {told}, and it is {status}"
            self.witness.require(agree, "promise 8", problem)

    async def _execute(self, run_id):
        weather, clock = self.weather, asyncio.get_running_loop().time
        # Some come after the storm, when a server can be reached.
        await asyncio.sleep(self.dice.choice([1, 12]) + self.dice.uniform(0, 2))
        began, seconds = clock(), _BUDGET - self.dice.uniform(2, 5) * weather.latency
        try:
            await self.client.execute(hurry, seconds, id=run_id, deadline=_BUDGET)
            told = history.STATUS_COMPLETED
        except DeadlineExceeded:
            told = history.STATUS_TIMED_OUT
        except RunCancelled:
            told = history.STATUS_CANCELLED
        undisturbed = weather.troubled_until < began - _RECOVERY
        weather.counts["undisturbed execute"] += undisturbed
        self._told[run_id] = told, undisturbed
