"""An erasure leaves nothing of a customer in a dump, and everything of the others."""

import asyncio
from contextlib import suppress

import pytest

from retoma import InvalidArgument, RetomaError, workflow
from retoma.testing import Environment
from tests.features.recovery.app import chain, do
from tests.support import customer
from tests.support.customer import close_case, open_case
from tests.support.dumps import sql, traces
from tests.support.waiting import until

SECRET = "4111-ada-lovelace"


@workflow
async def breeder(secret: str, depth: int) -> None:
    """Keeps starting children, attached and not, for as long as it lives."""
    while True:
        await do(secret)
        if depth:
            await breeder.options(detached=True).start(secret, depth - 1)
            await chain([secret])
        else:
            return


async def test_nothing_of_the_customer_is_left_and_another_is_untouched(served):
    client, url = served.client, served.database_url
    await served.worker(customer)
    await open_case(client, "c-ada", SECRET)
    other = await open_case(client, "c-bob", "5500-bob-tables")
    await (
        await client.bulk("delete", labels={"customer": "c-ada"}, status="running", reason=SECRET)
    ).result()
    await (await client.bulk("delete", workflow=customer.case)).result()
    assert await traces(url, SECRET) >= {
        *("history.body", "step_inputs.body", "chunks.body", "items.body", "items.input"),
        *("inbox.body", "receipts.key", "hooks.ending", "events.body", "events.key"),
        *("schedules.body", "runs.body", "bulks.body"),
    }
    assert await client.erase(labels={"customer": "c-ada"}) == (8, 1, 1)
    assert await traces(url, SECRET) | await traces(url, "c-ada") == set()
    assert await client.erase(labels={"customer": "c-ada"}) == (0, 0, 0)
    assert [it.action async for it in client.bulks()] == ["erase", "erase", "delete", "delete"]
    await close_case(client, other, "c-bob", "5500-bob-tables")


async def test_it_works_in_the_test_environment():
    async with Environment(customer) as env:
        await open_case(env.client, "c-ada", SECRET)
        assert await env.client.erase(labels={"customer": "c-ada"}) == (8, 1, 1)
        assert [run async for run in env.client.runs()] == []


@pytest.mark.slow
async def test_it_holds_while_the_runs_breed_and_are_forked_and_retried(served):
    client, other = served.client, await served.connect(await served.server())
    await served.worker(breeder, chain, do)
    roots = [await client.start(breeder, SECRET, 1, labels={"customer": "ada"}) for _ in range(3)]

    async def meddle():
        while runs := [run async for run in other.runs()]:
            for run in runs[:5]:
                with suppress(RetomaError):
                    await other.run(run.id).retry(step=1)
                    if run.workflow == "chain" and run.parent_id:
                        await other.run(run.id).fork(1)

    await until(lambda: sql(served.database_url, "SELECT FROM retoma.runs OFFSET 30"))
    meddling = asyncio.create_task(meddle())
    try:
        erased = await client.erase(labels={"customer": "ada"})
        assert await traces(served.database_url, SECRET) == set()
    finally:
        meddling.cancel()
    assert erased.runs > 10 * len(roots)


async def test_it_goes_on_when_its_caller_has_gone_and_stays_in_its_namespace(served):
    elsewhere = await served.connect(served.main, namespace="other")
    kept = await elsewhere.start("unknown", labels={"customer": "ada"})
    for _ in range(120):
        await served.client.start("unknown", SECRET, labels={"customer": "ada"})
    erasing = asyncio.create_task(served.client.erase(labels={"customer": "ada"}))
    begun = await until(lambda: anext(served.client.bulks(), None))
    erasing.cancel()
    with pytest.raises(InvalidArgument, match="cannot be stopped"):
        await served.client.get_bulk(begun.id).stop()
    assert (await served.client.get_bulk(begun.id).result()).done == 120
    assert await traces(served.database_url, SECRET) == set()
    assert (await kept.describe()).status == "running"


@workflow
async def relay(secret: str) -> None:
    await relay.options(detached=True).start(secret)


@pytest.mark.slow
async def test_it_catches_up_with_runs_that_each_start_the_next(served):
    await served.worker(relay)
    await served.client.start(relay, SECRET, labels={"customer": "ada"})
    await until(lambda: sql(served.database_url, "SELECT FROM retoma.runs OFFSET 50"))
    await asyncio.wait_for(served.client.erase(labels={"customer": "ada"}), 60)
    assert await traces(served.database_url, SECRET) == set()


@workflow
async def wide(secret: str, width: int) -> None:
    await asyncio.gather(*(wide(secret, 0) for _ in range(width)))


@pytest.mark.slow
async def test_a_second_call_waits_for_the_runs_that_the_first_has_yet_to_reach(served):
    await served.worker(wide)
    await served.client.execute(wide, SECRET, 200, labels={"customer": "ada"})
    first = asyncio.create_task(served.client.erase(labels={"customer": "ada"}))
    await until(lambda: sql(served.database_url, "SELECT FROM retoma.bulks WHERE done > 0"))
    first.cancel()
    await served.client.erase(labels={"customer": "ada"})
    assert await traces(served.database_url, SECRET) == set()


async def test_a_late_copy_of_a_child_s_start_brings_nothing_back(served, monkeypatch):
    await served.worker(wide)
    outbox, sent = served.main.engine.outbox, []

    async def deliver(*message, deliver=outbox._deliver):
        sent.append(message)
        await deliver(*message)

    monkeypatch.setattr(outbox, "_deliver", deliver)
    await served.client.execute(wide, SECRET, 1, labels={"customer": "ada"})
    await served.client.erase(labels={"customer": "ada"})
    await deliver(*sent[0])
    assert await traces(served.database_url, SECRET) == set()


async def test_it_needs_a_label(env):
    with pytest.raises(InvalidArgument, match="at least one label"):
        await env.client.erase(labels={})
