"""What a run costs as it grows: commits, bytes and rows read."""

import asyncio
import random
from collections import Counter

import pytest

from retoma import Signal, activity, workflow
from retoma_server.engine.service import Service
from retoma_server.store.base import FEW_ITEMS
from tests.features.workflows.histories import fetch
from tests.support.proxy import LossyTransport
from tests.support.waiting import until_explained


@activity
async def add_one(number: int) -> int:
    return number + 1


async def test_a_sequential_step_is_one_round_trip_and_one_commit(served):
    @workflow
    async def count(steps: int) -> int:
        number = 0
        for _ in range(steps):
            number = await add_one(number)
        return number

    client = await served.connect(served.main)
    calls = LossyTransport.around(client).sent
    await served.worker(count, add_one, client=client)
    await served.client.execute(count, 1)
    changes = []

    class Counting(Service):
        def on_commit(self, run, _):
            changes.append(run.key)

    served.main.engine.add(Counting())
    before = calls.copy()
    assert await served.client.execute(count, 40, id="counted") == 40
    # Beside the steps: the start, and the first turn.
    assert len(changes) == 40 + 2
    assert calls["Report"] - before["Report"] == 40 + 1
    assert calls["Poll"] - before["Poll"] <= 2 and not calls["Replay"]
    writers = "SELECT DISTINCT xmin::text FROM retoma.history WHERE run = $1"
    assert len(await fetch(served.database_url, writers, changes[0])) == 40 + 2


@pytest.mark.slow
async def test_a_fan_out_wider_than_what_a_cold_run_loads(app):
    width, calls = FEW_ITEMS + 60, Counter()

    @activity
    async def measure(index: int, padding: str) -> int:
        calls[index] += 1
        return index + len(padding)

    @workflow
    async def wide() -> list[int]:
        async def branch(index):
            await asyncio.sleep(0.01 if index % 7 == 0 else 0)
            return await measure(index, "x" * 5000 * (index % 2))

        return list(await asyncio.gather(*map(branch, range(width))))

    await app.worker(wide)
    run = await app.client.start(wide)
    await until_explained(run, "Nobody is polling for activity 'measure'")
    await app.worker(measure, concurrency=64)
    assert await run.result() == [index + 5000 * (index % 2) for index in range(width)]
    assert set(calls.values()) == {1}


async def test_a_cold_run_fires_and_withdraws_timers_beyond_those_it_loads(app):
    go = Signal("go")

    @workflow
    async def sleepers() -> int:
        far = [asyncio.create_task(asyncio.sleep(3600)) for _ in range(FEW_ITEMS + 20)]
        await asyncio.sleep(0)
        await asyncio.sleep(0.05)
        for task in far[-10:]:
            task.cancel()
        await go.receive()
        return sum(task.cancelled() for task in far)

    await app.worker(sleepers)
    run = await app.client.start(sleepers)
    await until_explained(run, "signal 'go'")
    timers = "SELECT FROM retoma.items WHERE step > 0"
    assert len(await fetch(app.database_url, timers)) == FEW_ITEMS + 10
    await run.signal(go)
    assert await run.result() == 10
    assert await fetch(app.database_url, timers) == []


@pytest.mark.slow
async def test_values_past_grpcs_default_limit(app):
    @activity
    async def reverse(text: str) -> str:
        return text[::-1]

    @workflow
    async def large(text: str) -> str:
        return await reverse(text)

    await app.worker(large, reverse)
    text = "ab" * 2_500_000
    assert await app.client.execute(large, text) == text[::-1]


@pytest.mark.slow
async def test_a_chat_that_passes_its_whole_conversation_has_a_linear_history(served):
    noise = random.Random(0)

    @activity
    async def reply(conversation: list[str]) -> str:
        return noise.randbytes(2500).hex()

    @workflow
    async def chat() -> int:
        conversation = []
        for _ in range(150):
            conversation.append(await reply(conversation))
        return sum(map(len, conversation))

    await served.worker(chat, reply)
    assert await served.client.execute(chat) == 750_000
    stored = """
        SELECT (SELECT sum(octet_length(body)) FROM retoma.history),
               (SELECT count(*) FROM retoma.items)
    """
    ((history_bytes, items),) = await fetch(served.database_url, stored)
    # Its inputs add up to 56 MB, and its results to 750 KB.
    assert 750_000 < history_bytes < 850_000 and items == 0
