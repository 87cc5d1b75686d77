"""A stock nginx refuses a call of over 1 MiB, and cuts a stream once it has carried that much."""

import asyncio

import pytest

from retoma import Client, PayloadTooLarge, RetomaError, RunFailed
from retoma._client import transport
from retoma_server.engine import dispatch
from retoma_server.engine.config import Config
from tests.faults.proxies import app
from tests.faults.proxies.app import attempts
from tests.support.waiting import exists, until, until_explained, until_status

pytestmark = pytest.mark.programs

PATIENT = Config(reconnect_grace=20)
TOO_LARGE = 1_500_000
LIMIT = r"proxy at .* too large .*client_max_body_size"


@pytest.fixture
async def client(cluster, behind):
    app.reset()
    cluster.balancer = await behind("nginx", stock=True, engine=PATIENT)
    await cluster.worker(app)
    return cluster.client


async def test_a_result_that_cannot_pass_fails_its_step_alone(client):
    others = asyncio.gather(*(client.execute(app.three_steps, f"run {n}") for n in range(30)))

    with pytest.raises(RunFailed, match=rf"result is 1,500,\d+ bytes, and a {LIMIT}"):
        await client.execute(app.makes, "large", TOO_LARGE)

    assert await others == [3] * 30
    assert set(attempts.values()) == {1}


async def test_results_that_pass_only_one_by_one_are_all_kept(client):
    sizes = [900_000, 600_000, 300_000, 100_000, 20_000] * 6

    calls = (client.execute(app.makes, f"run {n}", size) for n, size in enumerate(sizes))

    assert await asyncio.gather(*calls) == sizes
    assert set(attempts.values()) == {1}


async def test_an_argument_that_cannot_pass_blocks_its_run_until_it_can(cluster, client):
    run = await client.start(app.passes, TOO_LARGE)

    assert "client_max_body_size" in (await until_status(run, "blocked")).explanation
    assert await client.execute(app.three_steps, "other") == 3

    path = cluster.balancer.directory / "nginx.conf"
    path.write_text(path.read_text().replace("\nhttp {", "\nhttp { client_max_body_size 0;"))
    await cluster.balancer.restart()
    await run.retry()
    assert await run.result() == TOO_LARGE


async def test_a_call_or_an_answer_that_cannot_pass_fails_alone(client):
    waiting = asyncio.create_task(client.execute(app.keeps, "a", TOO_LARGE, id="r"))
    await until(lambda: exists(client.run("r")))

    with pytest.raises(PayloadTooLarge, match=LIMIT):
        await client.start(app.keeps, "a" * TOO_LARGE)
    with pytest.raises(RetomaError, match=LIMIT):
        await client.run("r").query(app.held)

    await client.run("r").signal(app.go, "b")
    assert await waiting == 2


async def test_waiting_calls_that_exceed_the_limit_together_are_all_answered(client):
    names = [f"run {n}" for n in range(20)]
    calls = [asyncio.create_task(client.execute(app.keeps, "a" * 200_000, id=it)) for it in names]

    for name in names:
        await until(lambda name=name: exists(client.run(name)), timeout=30)
    for name in names:
        await client.run(name).signal(app.go, "b")

    assert await asyncio.gather(*calls) == [200_001] * 20


async def test_a_caller_hears_of_a_cut_in_time_to_keep_its_runs(cluster, behind, monkeypatch):
    # Or gRPC's own ping would bring the news, after up to five seconds.
    pings = [it for it in transport._OPTIONS if it[0] != "grpc.keepalive_time_ms"]
    monkeypatch.setattr(transport, "_OPTIONS", pings)
    balancer = await behind("nginx", stock=True, engine=Config(reconnect_grace=5))
    await cluster.worker(app)
    async with Client(balancer.address, tls=balancer.tls) as client:
        waiting = asyncio.gather(
            client.execute(app.keeps, "a", id="r"),
            client.execute(app.keeps, "a", id="s", deadline=100),
        )
        for _ in range(6):
            await until_explained(await client.start(app.keeps, "a" * 200_000), "signal")
        for name in "rs":
            await client.run(name).signal(app.go, "b")

        assert await waiting == [2, 2]


async def test_a_lower_limit_also_fails_one_step_alone(cluster, behind):
    await behind("nginx", changes={"body_size 0": "body_size 128k"}, engine=PATIENT)
    await cluster.worker(app)

    with pytest.raises(RunFailed, match=LIMIT):
        await cluster.client.execute(app.makes, "large", 200_000)
    assert await cluster.client.execute(app.three_steps, "other") == 3


async def test_progress_that_cannot_pass_costs_no_lease(cluster, client):
    run = await client.start(app.beats, 150_000, 10)
    await until(lambda: attempts["beats"] > 20)
    membership = cluster.servers[0].engine.membership
    [(name, worker)] = membership.workers.items()
    later = worker.member.expires_at + 3

    await until(lambda: membership.workers[name].member.expires_at > later)
    app.gates["beats"].set()
    await run.result()


async def test_progress_that_cannot_pass_leaves_a_failure_to_be_retried(client):
    assert await client.execute(app.retried, TOO_LARGE) == 2


async def test_output_that_cannot_pass_stops_its_attempt(client):
    with pytest.raises(RunFailed, match=f"output is .* {LIMIT}"):
        await client.execute(app.emits, TOO_LARGE)
    assert app.gates["stopped"].is_set()


async def test_a_report_that_goes_to_another_server_frees_its_room(cluster, behind, monkeypatch):
    monkeypatch.setattr(dispatch, "_AUDIT_AFTER", 1000)
    await behind("nginx", stock=True, engine=PATIENT)
    await cluster.worker(app, concurrency=1)
    with pytest.raises(RunFailed):
        await cluster.client.execute(app.makes, "large", TOO_LARGE)

    for number in range(6):
        assert await cluster.client.execute(app.makes, f"run {number}", 100_000) == 100_000


@pytest.mark.parametrize("run_id", ["r", None])
@pytest.mark.parametrize("how", ["cancels", "closes"])
async def test_a_caller_who_leaves_a_call_made_apart_is_not_waited_for(
    cluster, behind, how, run_id
):
    balancer = await behind("nginx", stock=True, engine=Config(reconnect_grace=1000))
    await cluster.worker(app)
    async with Client(balancer.address, tls=balancer.tls) as caller:
        with pytest.raises(PayloadTooLarge):
            await caller.start(app.keeps, "a" * TOO_LARGE)
        call = asyncio.create_task(caller.execute(app.keeps, "a" * 200_000, id=run_id))
        found = await until(lambda: anext(cluster.client.runs(), None))
        if how == "cancels":
            call.cancel()
        else:
            await caller.close()

        await until_status(cluster.client.run(found.id), "cancelled", timeout=10)
        await asyncio.gather(call, return_exceptions=True)
