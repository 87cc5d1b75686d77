"""An agent's large inputs, which travel as differences, reach every attempt exactly."""

from tests.simulation.stories.story import Story
from tests.support.conversations import converse, read_all


class Conversations(Story):
    code = (converse, read_all)

    async def play(self):
        await self.pause(6)
        run = await self.client.start(converse, self.dice.randrange(1000), 6, 2)
        self.witness.require(await run.result() == 0, "values", f"{run.id} got another input")
