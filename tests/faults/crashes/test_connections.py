"""Lost messages and broken connections between live processes."""

import asyncio
import threading
import time

import pytest

import retoma
from retoma import Client, Retry, Signal, Worker, activity, activity_info, heartbeat, workflow
from retoma_server.engine.config import Config
from tests.support.proxy import LossyTransport, Proxy
from tests.support.waiting import until, until_described, until_explained

go = Signal("go")


@pytest.fixture
def attempts():
    return []


@pytest.fixture
def pay(attempts):
    @activity(timeout="1 hour", retry=Retry(attempts=1))
    async def pay(cents: int) -> int:
        attempts.append((cents, activity_info().attempt))
        return cents

    return pay


@pytest.fixture
def pays(pay):
    @workflow
    async def pays() -> int:
        first = await pay(1)
        await go.receive()
        return first + await pay(2)

    return pays


async def lossy_client(cluster):
    await cluster.start(engine=Config(lease=3))
    client = await cluster.connect(cluster.main)
    return client, LossyTransport.around(client)


async def test_a_task_whose_delivery_is_lost_comes_again_as_attempt_one(
    cluster, pays, pay, attempts
):
    client, lossy = await lossy_client(cluster)
    lossy.drop_reply("Poll", when=lambda delivery: delivery.tasks, times=100)
    await cluster.worker(pays)
    await cluster.worker(pay, client=client)
    assert await (await cluster.client.start(pays, signal=go)).result() == 3
    assert attempts == [(1, 1), (2, 1)] and lossy.dropped["Poll"] >= 2


@pytest.mark.parametrize(
    ("lose", "method", "when"),
    [
        ("drop_reply", "Poll", lambda delivery: delivery.activations),
        ("drop_request", "Report", None),
        ("drop_reply", "Report", None),
        ("drop_reply", "Join", None),
        ("drop_reply", "Start", None),
        ("drop_reply", "Signal", None),
    ],
    ids=["a turn", "a report", "a receipt", "a lease", "a start's reply", "a signal's reply"],
)
async def test_a_lost_message_doubles_nothing(cluster, pays, pay, attempts, lose, method, when):
    client, lossy = await lossy_client(cluster)
    getattr(lossy, lose)(method, when=when, times=2)
    await cluster.worker(pays, pay, client=client)
    run = await client.start(pays)
    if method == "Poll":  # or the turn may come with the receipt for checking the signal
        await until(lambda: lossy.dropped[method])
    await run.signal(go)
    assert await run.result() == 3
    assert attempts == [(1, 1), (2, 1)] and lossy.dropped[method]
    assert [event.kind for event in await run.history() if event.name == "go"] == ["signal"]
    assert len([each async for each in client.runs()]) == 1


async def test_progress_is_sent_again_after_a_lost_renewal(cluster):
    @activity
    async def copy() -> None:
        heartbeat(700)
        await asyncio.Event().wait()

    @workflow
    async def copies() -> None:
        await copy()

    client, lossy = await lossy_client(cluster)
    lossy.drop_request("Renew", when=lambda it: any(held.HasField("progress") for held in it.held))
    await cluster.worker(copies, copy, client=client)
    run = await client.start(copies)
    await until_described(run, lambda it: it.pending and it.pending[0].progress == 700, timeout=15)
    assert lossy.dropped["Renew"] == 1


async def test_client_and_worker_reconnect_by_themselves(served, pays, pay, attempts):
    with Proxy(served.main.address) as proxy:
        async with Client(proxy.address) as client:
            worker = await served.worker(pays, pay, client=client)
            run = await client.start(pays)
            result = asyncio.ensure_future(run.result())
            await until_explained(run, "signal 'go'")
            proxy.cut(refuse=True)
            signal = asyncio.ensure_future(run.signal(go))
            assert not (await asyncio.wait([signal, result], timeout=0.2))[0]
            proxy.heal()
            await signal
            assert await result == 3
            await served.stop(worker)
    assert attempts == [(1, 1), (2, 1)]


async def test_a_worker_that_was_cut_off_past_its_lease_joins_again(cluster):
    await cluster.start(engine=Config(lease=1))
    workers = lambda: cluster.main.engine.membership.workers  # noqa: E731
    with Proxy(cluster.main.address) as proxy:
        async with Client(proxy.address) as client:
            worker = await cluster.worker(waits, client=client)
            run = await cluster.client.start(waits)
            await until_explained(run, "signal 'go'")
            (first,) = workers()
            proxy.cut(refuse=True)
            await until(lambda: not workers())
            await run.signal(go)
            proxy.heal()
            assert await run.result() is True
            assert first not in workers()
            await cluster.stop(worker)


@workflow
async def waits() -> bool:
    return await go.receive()


async def test_a_client_gives_up_after_its_patience_and_says_what_to_do(served):
    with Proxy(served.main.address) as proxy:
        proxy.cut(refuse=True)
        async with Client(proxy.address, patience=0.1) as client:
            with pytest.raises(retoma.Unavailable, match=f"{proxy.address}.*retoma dev"):
                await client.start(waits)


async def test_a_timer_is_not_early_on_a_worker_that_is_slow_to_read_its_first_delivery(processes):
    renewed, marks = threading.Event(), []

    def stall(delivery):
        if delivery.activations and not marks:
            assert renewed.wait(30)
            time.sleep(0.5)
            marks.append(time.time())

    @workflow
    async def naps() -> None:
        await retoma.sleep(0.4)

    await processes.server()  # a process of its own, so that it renews while this loop is blocked
    client = processes.client()
    lossy = LossyTransport.around(client)
    lossy.drop_reply("Renew", when=lambda _: renewed.set())
    lossy.drop_reply("Poll", when=stall)
    run = await client.start(naps)
    async with Worker(client, naps):
        await run.result()
    (fired,) = [event for event in await run.history() if event.kind == "timer_fired"]
    # What is left of the worker's lag is the time that a reply takes to travel.
    assert fired.at.timestamp() - marks[0] > 0.2
