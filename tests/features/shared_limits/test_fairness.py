import asyncio

from retoma import Concurrency, activity, workflow
from retoma.testing import Environment
from retoma_server.engine.services import permits


async def test_keys_that_share_a_limit_are_served_oldest_first_however_many(monkeypatch):
    monkeypatch.setattr(permits, "_LANES", 2)
    served = []

    @activity(limits=[Concurrency("all", 1), Concurrency("each", 1, key=str)])
    async def call(user: int) -> None:
        served.append(user)

    @workflow
    async def crowd() -> None:
        await asyncio.gather(*map(call, range(12)))

    async with Environment(crowd, call) as env:
        await env.client.execute(crowd)
    assert served == list(range(12))
