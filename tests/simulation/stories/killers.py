"""A task that kills each worker that takes it, beside others that do no harm."""

import asyncio
from types import SimpleNamespace

from retoma import ActivityError, Retry, activity, workflow
from retoma.v1.history_pb2 import STATUS_BLOCKED
from tests.simulation.determinism import current_process
from tests.simulation.programs import current_life
from tests.simulation.stories.story import Story

_ATTEMPTS = 2
_UNHEARD = ("lost answer of runs.commit", "write that lands after its failure", "crash server")

# Workflow code cannot see a context variable, so it finds its worker here.
current = SimpleNamespace(kill=None)


@activity(retry=Retry(attempts=_ATTEMPTS, first_delay=0))
async def chore(seconds: float, deadly: bool) -> None:
    await asyncio.sleep(seconds)
    if deadly:
        current.kill(current_life.get().process)
        await asyncio.Event().wait()


@workflow
async def errand(seconds: float, deadly: bool) -> str:
    try:
        await chore(seconds, deadly)
    except ActivityError as error:
        return f"{error.type}: {error}"
    return "done"


@workflow
async def poison() -> None:
    current.kill(current_process())


class Killers(Story):
    share = 0.08
    code = (chore, errand, poison)
    suits_fair_weather = False

    async def play(self):
        current.kill = self._kill
        await self.pause(3)
        bystanders = [
            await self.client.start(errand, 2.0, False, id=f"bystander-{number}")
            for number in range(self.dice.randint(2, 4))
        ]
        await self.dice.choice([self._activity_kills, self._turn_kills])()
        # Whether a bystander was charged for another's death is checked in `deaths.py`.
        for run in bystanders:
            await run.result()

    def check(self):
        # The log line follows a commit, so a server that is not told of that commit writes none.
        heard = not any(self.weather.counts[fault] for fault in _UNHEARD)
        named = any("'culprit'" in verdict for verdict in self.witness.culprits)
        self.witness.require(named or not heard, "promise 6", "no server has logged the culprit")

    def _kill(self, process):
        if worker := self.cluster.kill(process):
            self.witness.killers[worker] = self.witness.tables.ids["default", "culprit"]

    async def _activity_kills(self):
        self.weather.note("activity that kills")
        result = await (await self.client.start(errand, 0.5, True, id="culprit")).result()
        named = result.startswith("WorkerLost") and "chore" in result
        self.witness.require(named, "promise 6", f"the culprit ended with {result!r}")

    async def _turn_kills(self):
        self.weather.note("turn that kills")
        witness, run = self.witness, await self.client.start(poison, id="culprit")

        def is_blamed():
            state = witness.state_of(run.id)
            return state.status == STATUS_BLOCKED and not witness.excuses(state.blocked.message)

        await self.until(is_blamed)
        await run.terminate()
