"""Tenants of all priorities share a rate and two concurrency limits, and all are served."""

import asyncio

from retoma import Concurrency, Rate, activity, activity_info, workflow
from tests.simulation.stories.story import Story

_RATE, _WINDOW = 4, 1.0
# A worker's clock lags the server's by the quickest reply's travel time.
_CLOCK_LAG = 0.05
_starts = []


@activity(limits=[Concurrency("user", 2, key=int), Rate("calls", _RATE, per=_WINDOW)])
async def metered(user: int) -> int:
    _starts.append((asyncio.get_running_loop().time(), activity_info().run_id))
    await asyncio.sleep(0.1 * user)
    return user


@workflow
async def tenant(users: list[int]) -> list[int]:
    return await asyncio.gather(*map(metered, users))


class Sharing(Story):
    code = (tenant, metered)

    async def play(self):
        _starts.clear()
        await asyncio.gather(*(self._tenant(name) for name in ("a", "b", None)))

    async def _tenant(self, name):
        await self.pause(5)
        users = [self.dice.randrange(3) for _ in range(self.dice.choice((1, 3, 10)))]
        priority = self.dice.randint(1, 5)
        run = await self.client.start(tenant, users, priority=priority, fairness_key=name)
        self.witness.require(await run.result() == users, "values", f"{run.id} got other results")

    def check(self):
        for first, later in zip(_starts, _starts[_RATE:], strict=False):
            holds = later[0] - first[0] >= _WINDOW - _CLOCK_LAG
            self.witness.require(holds, "limits", f"{_RATE + 1} starts from {first} to {later}")
