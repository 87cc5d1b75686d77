"""A tree fails in an outage and is retried, and a busy customer is erased."""

import asyncio
from contextlib import suppress

from retoma import (
    FatalError,
    RetomaError,
    Retry,
    RunFailed,
    Signal,
    activity,
    activity_info,
    run_info,
    set_labels,
    sleep,
    workflow,
)
from tests.simulation.database import is_injected
from tests.simulation.stories.story import Story

consent = Signal("consent", str)
_calls, _down = [], set()


@activity(retry=Retry(attempts=None))
async def provide(name: str) -> str:
    _calls.append((name, activity_info().idempotency_key))
    if name in _down:
        raise FatalError("the provider is down")
    return name


@workflow
async def supplier(name: str) -> str:
    return await provide(f"{name}-quote") + await provide(f"{name}-ship")


@workflow(signals=[consent])
async def purchase() -> list[str]:
    first = [await provide("reserve"), await consent.receive(), await supplier("a")]
    return [*first, *await asyncio.gather(supplier("b"), supplier("c")), await provide("pay")]


class Retries(Story):
    code = (purchase, supplier, provide)

    async def play(self):
        _calls.clear()
        _down.clear()
        outages = self.dice.sample(["a-ship", "b-ship", "c-quote", "pay"], self.dice.randint(1, 2))
        _down.update(outages)
        await self.pause(2)
        run = await self.client.start(purchase, id="purchase", signal=(consent, "yes"))
        while True:
            try:
                result = await run.result()
                break
            except RunFailed:
                _down.difference_update(name for name, _ in _calls)
                await self._retry(run)
        wanted = ["reserve", "yes", *(f"{it}-quote{it}-ship" for it in "abc"), "pay"]
        self.witness.require(result == wanted, "values", f"the retried run gave {result}")

    async def _retry(self, run):
        retries, count = self.witness.state_of(run.id).retries, len(_calls)
        if self.dice.random() < 0.5:
            finished = await (await self.client.bulk("retry", workflow=purchase)).result()
            if finished.refused and is_injected(finished.problems[0]):
                return
        else:
            await asyncio.gather(run.retry(), self.cluster.connect().run(run.id).retry())
        is_stored = self.witness.state_of(run.id).retries > retries
        self.witness.require(is_stored, "promise 8", "a retry is said to be done, and is not")
        await self.until(lambda: self.witness.state_of(run.id).closed_at)
        again = {name for name, _ in _calls[count:]} & {"reserve", "a-quote"}
        self.witness.require(not again, "promise 2", f"a retry did {again} again")

    def check(self):
        once = len(set(_calls)) == len(dict(_calls))
        self.witness.require(once, "promise 2", f"a retry changed an idempotency key: {_calls}")


@workflow
async def account(depth: int, is_root: bool) -> None:
    if is_root:
        set_labels({"customer": "gone"})
    for number in range(3 * bool(depth)):
        await account.options(id=f"{run_info().id}-{number}", detached=True).start(depth - 1, False)
        await sleep(1)
    await consent.receive()


class Erasures(Story):
    code = (account,)

    async def play(self):
        client, runs = self.client, self.witness.tables.runs
        await client.start(account, 2, True, id="account")
        await self.until(lambda: any(run.labels.get("customer") for run in runs.values()))
        await self.pause(4)
        await asyncio.gather(self._fork(), self._erase())

    async def _fork(self):
        await self.pause(0.5)
        children = [run.id for run in self._left() if run.parent]
        with suppress(RetomaError):
            await self.client.run(self.dice.choice(children or ["account"])).fork(1)

    async def _erase(self):
        await self.cluster.connect().erase(labels={"customer": "gone"})
        self._require_no_runs()

    def check(self):
        self._require_no_runs()

    def _require_no_runs(self):
        left = [run.id for run in self._left()]
        self.witness.require(not left, "promise 8", f"the erasure is done, and left {left}")

    def _left(self):
        return [run for run in self.witness.tables.runs.values() if run.workflow == "account"]
