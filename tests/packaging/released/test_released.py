"""Workers, clients and servers of 0.1.0 work with those of this version."""

import sys

import httpx
import pytest

from retoma import RetomaError, Update, Worker, workflow
from tests.packaging.released import app
from tests.support.postgres import drop_database, new_database
from tests.support.processes import run_cli
from tests.support.waiting import until, until_described, until_explained, until_status

APP = app.__name__


@pytest.fixture
async def database_url(shared_postgres):
    """An empty database, which the first server migrates as far as it knows how."""
    url = await new_database(shared_postgres[0])
    yield url
    await drop_database(shared_postgres[0], url)


@pytest.mark.parametrize("released", ["worker", "client", "worker and client", "server"])
async def test_a_released_part_works_with_the_new_ones(processes, old, released):
    def version(part):
        return old if part in released else {}

    await processes.server(env=version("server"))
    await processes.worker(APP, env=version("worker"))
    words = ("-m", APP, processes.address, "a")
    said = (await run_cli(*words, program=[sys.executable], env=version("client"))).json
    assert said["from"].startswith(old["PYTHONPATH"].split(":")[0]) == ("client" in released)
    _, paid, parcel, shouted = said["result"]
    assert paid.startswith("shop pays buyer 12.50 EUR under ")
    assert (parcel, shouted) == ("parcel", "A")
    assert said["paid"].startswith("shop pays buyer 1 EUR under ")


@pytest.mark.parametrize("is_upgraded", [False, True])
async def test_a_released_workers_signals_are_recorded_only_where_their_wait_is_certain(
    processes, old, is_upgraded
):
    await processes.server()
    worker = await processes.worker(APP, env=old)
    client = processes.client()

    async def asked():
        return [it.prompt async for it in client.approvals()] == ["a", "b", "c"]

    async def record():
        return {it.approval.prompt: (it.outcome, it.answer) async for it in client.decisions()}

    run = await client.start(app.parcels, ["a", "b", "c"])
    await until(asked)
    await run.signal(app.shipped, "c")
    assert await until(record) == {"c": ("answered", "c")}
    # Two signals in one turn end two waits, and such a worker does not say which took which.
    await worker.terminate()
    for name in "ba":
        await run.signal(app.shipped, name)
    await processes.worker(APP, env={} if is_upgraded else old)
    assert await run.result() == ["a", "b", "c"]
    later = {it: ("answered", it) if is_upgraded else ("closed", None) for it in "ab"}
    assert await record() == {**later, "c": ("answered", "c")}


async def test_an_open_run_and_its_fork_keep_their_keys_through_an_upgrade(processes, old):
    server = await processes.server(env=old)
    worker = await processes.worker(APP, env=old | {"BANK_IS_DOWN": "1"})
    client = processes.client()
    run = await app.begin(client, "a")

    async def children():
        return [it.id async for it in client.runs(parent="a")]

    child = client.run((await until(children))[0])
    failing = await until_described(child, lambda it: it.pending and it.pending[0].last_error)
    key = failing.pending[0].last_error.message

    await worker.terminate()
    await server.terminate()
    server.env = {}
    await server.start()
    await processes.worker(APP)
    result = await app.finish(client, "a")
    assert result[1] == f"shop pays buyer 12.50 EUR under {key}"

    await run.fork(step=2, id="b")
    assert await app.finish(client, "b") == result


async def test_a_released_worker_blocks_on_newer_replay_rules(processes, old):
    await processes.server()
    new = await processes.worker(APP)
    client = processes.client()
    run = await app.begin(client, "a")
    await until_explained(run, "signal 'go'")
    await new.terminate()

    await processes.worker(APP, env=old)
    await run.signal(app.go, key="once")
    assert "Upgrade the worker" in (await until_status(run, "blocked")).explanation
    await new.start()
    assert (await app.finish(client, "a"))[2:] == ["parcel", "A"]


async def test_a_released_worker_blocks_on_a_run_that_has_had_an_update(processes, old):
    @workflow(name="order")
    async def with_an_update(token: str) -> list[str]:
        Update("note").on(lambda _: "noted")
        return await app.order.fn(token)

    await processes.server()
    released = await processes.worker(APP, env=old)
    client = processes.client()
    run = await app.begin(client, "a")
    await until_explained(run, "signal 'go'")
    await released.terminate()
    async with Worker(client, with_an_update):
        assert await run.update("note") == "noted"

    await released.start()
    await run.signal(app.go, key="once")
    assert "Upgrade the worker" in (await until_status(run, "blocked")).explanation


@pytest.mark.slow
@pytest.mark.parametrize("is_cached", [True, False])
async def test_a_released_worker_blocks_on_a_run_that_begins_with_an_update(
    processes, old, is_cached
):
    server = await processes.server()
    run = await processes.client().start("order", "a", id="a", update=("note", 1), key="k")
    if not is_cached:
        await server.terminate()
        await server.start()

    await processes.worker(APP, env=old)

    assert "Upgrade the worker" in (await until_status(run, "blocked")).explanation


async def test_a_released_server_that_is_left_running_commits_nothing(processes, old):
    left = await processes.server(env=old)
    await processes.server()
    with pytest.raises(RetomaError):
        await processes.client(left.address, patience=0.5).start("anything", id="late")
    assert [run async for run in processes.client(processes.servers[-1].address).runs()] == []


async def test_named_arguments_reach_a_released_worker_in_their_places(processes, old):
    server = await processes.server()
    async with httpx.AsyncClient(base_url=server.http_url, trust_env=False, timeout=50) as http:

        async def start(call, **args):
            return (await http.post(f"/api/v1/workflows/transfer/{call}", json={"args": args})).text

        assert "give args as a list" in await start("runs", target="B", source="A")
        await processes.worker(APP, env=old)
        assert "A pays B" in await start("execute", target="B", source="A")
        assert "give 'target' too" in await start("execute", source="A", note="rent")
