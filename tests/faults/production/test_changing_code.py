import asyncio

import pytest

import retoma
from retoma import Signal, activity, condition, continue_as_new, patched, workflow
from retoma.v1.history_pb2 import Empty
from retoma.v1.run_service_pb2 import RunRequest
from tests.faults.production.common import pair
from tests.support.waiting import until, until_explained, until_status

go = Signal("go")


@activity
async def first() -> str:
    return "first"


@activity
async def second() -> str:
    return "second"


@workflow(name="job")
async def old() -> list[str]:
    done = [await first()]
    await go.receive()
    return [*done, await first()]


@workflow(name="job")
async def careless() -> list[str]:
    done = [await second()]
    await go.receive()
    return [*done, await first()]


@workflow(name="job")
async def careful() -> list[str]:
    done = [await (second() if patched("use-second") else first())]
    await go.receive()
    return [*done, await (second() if patched("end-with-second") else first())]


async def waiting(client, code, *args, **options):
    run = await client.start(code, *args, **options)
    await until_explained(run, "signal 'go'")
    return run


async def test_a_patch_applies_only_where_a_run_has_not_been(app):
    worker = await app.worker(old, first)
    before = await waiting(app.client, old)
    await app.stop(worker)
    worker = await app.worker(careful, first, second)
    after = await waiting(app.client, careful)
    await app.stop(worker)
    await app.worker(careful, first, second)
    for run in (before, after):
        await run.signal(go)
    assert await before.result() == ["first", "second"]
    assert await after.result() == ["second", "second"]


async def test_a_patch_can_be_removed_once_no_run_took_the_old_branch(app):
    worker = await app.worker(careful, first, second)
    run = await waiting(app.client, careful)
    await app.stop(worker)
    await app.worker(careless, first, second)
    await run.signal(go)
    assert await run.result() == ["second", "first"]


async def blocked_run(cluster, client):
    worker = await cluster.worker(old, first, client=client)
    run = await waiting(client, old)
    await cluster.stop(worker)
    await cluster.worker(careless, first, second, client=client)
    await run.signal(go)
    return run, await until_status(run, "blocked")


async def test_a_mismatch_blocks_one_run_until_fitting_code_returns(app):
    run, description = await blocked_run(app, app.client)
    assert "At step 1 the history has activity first" in description.reason
    for part in ("the code issued activity second", "test_changing_code.py", "patched()"):
        assert part in description.reason
    other = await app.client.start(careless, signal=go)
    assert await other.result() == ["second", "first"]
    await app.worker(old, first)
    assert await run.result() == ["first", "first"]
    assert [event.kind for event in await run.history()].count("blocked") == 1


async def test_a_blocked_run_ends_when_cancelled(served):
    run, _ = await blocked_run(served, served.client)
    await run.cancel()
    with pytest.raises(retoma.RunCancelled):
        await run.result()


async def test_a_blocked_run_finds_fitting_code_that_already_polls_another_server(cluster):
    here, there = await pair(cluster)
    worker = await cluster.worker(old, first, client=here.client)
    run = await waiting(here.client, old)
    await cluster.stop(worker)
    await cluster.worker(old, first, client=there.client)
    await until(lambda: there.engine.dispatcher.sessions)
    await cluster.worker(careless, first, second, client=here.client)
    await until(lambda: here.engine.dispatcher.sessions)
    await run.signal(go)
    assert await run.result() == ["first", "first"]
    assert "blocked" in [event.kind for event in await run.history()]


def build(name):
    @activity
    async def which() -> str:
        return name

    @workflow(pinned=True)
    async def sticky(again: bool) -> list[str]:
        await go.receive()
        if again:
            continue_as_new(False)
        return [name, await which(), await retoma.step("inline", lambda: name)]

    return sticky, which


async def builds(client):
    found = (await client._connection.call("Builds", Empty())).builds
    return {each.name: (each.open_runs, each.oldest_run, each.workers) for each in found}


async def test_a_pinned_run_waits_for_its_build_and_leaves_it_by_continuing(app):
    worker = await app.worker(*build("v1"), build="v1")
    stays = await waiting(app.client, "sticky", False, id="stays")
    moves = await waiting(app.client, "sticky", True)
    await app.stop(worker)
    await app.worker(*build("v2"), build="v2")
    await stays.signal(go)
    assert await (await app.client.start("sticky", False, signal=go)).result() == ["v2"] * 3
    assert await builds(app.client) == {"v1": (2, "stays", 0), "v2": (0, "", 1)}
    assert "v1" in (await stays.describe()).explanation
    assert await builds(await app.connect(app.main, namespace="other")) == {}

    await app.worker(*build("v1"), build="v1", retiring=True)
    assert await stays.result() == ["v1"] * 3
    await moves.signal(go)
    await until(lambda: _generation(app.client, moves))
    await moves.signal(go)
    assert await moves.result() == ["v2"] * 3
    fresh = await asyncio.gather(*(app.client.start("sticky", False, signal=go) for _ in range(8)))
    assert [await run.result() for run in fresh] == [["v2"] * 3] * 8
    assert await builds(app.client) == {"v1": (0, "", 1), "v2": (0, "", 1)}


async def _generation(client, run):
    return (await client._connection.call("Describe", RunRequest(id=run.id))).generation


number = Signal("number", int)


@workflow
async def by_receive(total: int, numbers: list[int]) -> list[int]:
    for _ in range(5):
        numbers.append(await number.receive())
    await first()
    if len(numbers) < total:
        continue_as_new(total, numbers)
    return numbers


@workflow
async def by_handler(total: int, numbers: list[int]) -> list[int]:
    goal = min(total, len(numbers) + 5)
    number.on(numbers.append)
    await condition(lambda: len(numbers) >= goal)
    await first()
    if len(numbers) < total:
        continue_as_new(total, numbers)
    return numbers


@pytest.mark.parametrize("code", [by_receive, by_handler], ids=["receive", "handler"])
async def test_steady_signals_survive_continue_as_new(app, code):
    await app.worker(code, first)
    run = await app.client.start(code, 120, [])

    async def send(numbers):
        for each in numbers:
            await run.signal(number, each)

    senders = [range(0, 40), range(40, 80), range(80, 120)]
    await asyncio.gather(*map(send, senders))
    received = await run.result()
    assert len(received) == 120
    for sender in senders:
        assert [each for each in received if each in sender] == list(sender)
    assert await _generation(app.client, run) >= 1
