"""One publisher's events reach each run once and in order, whatever is sent again."""

import asyncio

from retoma import Signal, sleep, wait_for_event, workflow
from retoma.v1.history_pb2 import Event
from tests.simulation.stories.story import Story

price = Signal("price", dict[str, int])


@workflow
async def follower(last: int, rest: float) -> list[int]:
    seen = []
    while last not in seen:
        seen.append((await wait_for_event(price, match={"stock": 1}))["number"])
        if rest:
            await sleep(rest)
    return seen


class Events(Story):
    code = (follower, price)

    async def play(self):
        dice, last = self.dice, self.dice.randint(3, 6)
        runs = [
            await self.client.start(follower, last, rest, id=f"follower-{rest}")
            for rest in (0.0, 0.5)[: dice.randint(1, 2)]
        ]
        sent = []
        for number in range(1, last + 1):
            await asyncio.sleep(dice.choice([0, 0, 0.5, 1.5]))
            key = dice.choice([None, f"price-{number}"])
            sent.append(event := self._event(number, key))
            await event.send()
            self.witness.require(event.done, "promise 8", f"{event.what}: {event.refusal}")
            if dice.random() < 0.3:
                await dice.choice(sent).repeat()
            if key and dice.random() < 0.3:
                await self.client.publish(price, {"stock": 1, "number": -number}, key=key)
        for run in runs:
            seen = await run.result()
            in_order = seen == list(range(1, last + 1))
            self.witness.require(in_order, "promise 8", f"{run.id} saw the events {seen}")

    def _event(self, number, key):
        def is_stored():
            rows = self.witness.store.events.rows.values()
            bodies = (Event.FromString(row.new.body).payload.json for row in rows)
            return any(f'"number":{number}}}' in body for body in bodies)

        def publish(client):
            return client.publish(price, {"stock": 1, "number": number}, key=key)

        return self.request(f"event {number}", publish, is_stored)
