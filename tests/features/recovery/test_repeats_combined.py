"""A restart of an id meets repeats that come from retries, forks, hooks, triggers and failures."""

import asyncio
import json
from collections import Counter
from functools import partial

import httpx
import pytest

from retoma import (
    HookClosed,
    RetomaError,
    RunNotFound,
    Signal,
    Trigger,
    Unavailable,
    continue_as_new,
    workflow,
)
from retoma._payloads import wire
from retoma.v1.history_pb2 import STATUS_COMPLETED
from retoma.v1.run_service_pb2 import (
    IF_ENDED_RESTART,
    ForkRequest,
    ResumeRequest,
    SignalRequest,
    StartRequest,
)
from retoma_server.api.joining import Joining
from retoma_server.api.validating import Validating
from retoma_server.core import schedules
from retoma_server.engine.services import retention
from tests.features.recovery.app import approve, chain, do, waiter, world
from tests.features.recovery.test_repeats import (
    YES,
    listener,
    open_question,
    restart,
    tell,
    was_left_alone,
)
from tests.features.triggers import senders
from tests.support.waiting import until_explained, until_status

placed = Signal("placed", dict)
amount_as_text, amount = Signal("amount", str), Signal("amount", int)


@workflow
async def two_hooks() -> None:
    first, _ = approve.hook("first"), approve.hook("second")
    await first.receive()


@workflow(start_on=[Trigger(placed, id="w", if_ended="restart")], signals=[approve])
async def triggered(event: dict) -> str:
    return await approve.receive()


@workflow(signals=[approve])
async def continuing(left: int) -> str:
    heard = await approve.receive()
    if left:
        await continue_as_new(left - 1)
    return heard


@workflow
async def hooked() -> str:
    return await approve.hook("pay").receive()


@workflow
async def parent() -> str:
    return await waiter.options(id="w")()


@workflow
async def pays_then_asks_twice() -> int:
    await do("pay")
    await amount_as_text.receive()
    return await amount.receive()


def starting(workflow="waiter", *args, **more):
    more = {"signal": "approve", "signal_payload": YES, "if_ended": IF_ENDED_RESTART} | more
    values = [wire.of_text(json.dumps(it)) for it in args]
    return StartRequest(workflow=workflow, id="w", args=values, request_id="once", **more)


@pytest.mark.parametrize("message", ["signal", "update"])
@pytest.mark.parametrize("with_start", [False, True])
async def test_a_repeat_that_meets_a_restart_is_not_refused(served, message, with_start):
    client, other = served.client, await served.connect(await served.server())
    await served.worker(listener)
    refusals, kind = Counter(), approve if message == "signal" else tell

    def send():
        if with_start:
            return other.start(listener, "a", id="w", key="k", **{message: (kind, "x")})
        return getattr(other.run("w"), message)(kind, "x", key="k")

    async def repeat():
        while not restarting.done():
            try:
                await send()
            except RetomaError as error:
                refusals[repr(error)] += 1

    async def restart_often():
        for _ in range(40):
            own = await client.start(
                listener, "a", id="w", if_ended="restart", signal=(approve, "own")
            )
            assert await own.result() == "a: own"

    first = await client.start(listener, "a", id="w")
    await send()
    await first.result()
    restarting = asyncio.create_task(restart_often())
    await asyncio.gather(restarting, repeat())

    assert not refusals


async def test_a_repeated_start_that_meets_the_first_restart_is_not_refused(client, monkeypatch):
    start = partial(client.start, listener, "a", id="w", update=(tell, "yes"), key="k")
    first, read, following = await start(), Joining._require_existing, []

    async def read_before_a_restart(*args):
        monkeypatch.undo()
        found = await read(*args)
        following.append(await restart(client, listener, "a"))
        return found

    monkeypatch.setattr(Joining, "_require_existing", read_before_a_restart)

    assert (await start())._execution == first._execution
    assert await was_left_alone(*following)


async def test_a_signal_that_one_execution_refused_still_begins_the_next(served, monkeypatch):
    await served.worker(pays_then_asks_twice, do)
    client, check = served.client, Validating.signal
    start = partial(
        client.start, pays_then_asks_twice, id="w", if_ended="restart", signal=("amount", "ten")
    )
    first = await start()
    await until_explained(first, "amount")

    async def check_before_a_restart(*args):
        monkeypatch.undo()
        await check(*args)  # this run now waits for a number, and a new one would take the text
        await first.signal(amount, 1)
        await first.result()
        second = await start()
        await second.signal(amount, 2)
        await second.result()

    monkeypatch.setattr(Validating, "signal", check_before_a_restart)
    third = await start()

    await third.signal(amount, 3)
    assert (third.created, await third.result()) == (True, 3)


async def test_a_firing_that_is_carried_out_again_spares_the_restart_of_what_it_replaced(
    served, monkeypatch
):
    await served.worker(waiter)
    client, cancels, cancel_of = served.client, [], schedules.cancel_of
    monkeypatch.setattr(
        schedules, "cancel_of", lambda it: cancels.append(cancel_of(it)) or cancels[-1]
    )
    schedule = await client.schedule("s", waiter, cron="@yearly", overlap="replace")
    replaced = await schedule.trigger()
    await schedule.trigger()
    await until_status(replaced, "cancelled")
    following = await client.start(waiter, id=replaced.id, if_ended="restart")

    await served.main.engine.apply(bytes.fromhex(following._execution), cancels[0])

    assert await was_left_alone(following)


async def test_a_repeated_fork_makes_no_second_run_once_its_source_is_another_workflow(client):
    call, request = client._connection.call, ForkRequest(id="w", step=1, request_id="once")
    await client.execute(chain, ["a"], id="w")
    first = await call("Fork", request)
    await client.start(continuing, 0, id="w", if_ended="restart", signal=(approve, "yes"))
    await client.run("w").result()

    assert (await call("Fork", request)).id == first.id


async def test_a_repeated_execute_is_not_misled_by_a_later_answer_with_its_key(client):
    call = client._connection.call
    request = StartRequest(workflow="waiter", id="w", request_id="once", key="k")
    request.signal, request.if_ended = "approve", IF_ENDED_RESTART
    request.signal_payload.CopyFrom(YES)
    assert wire.text_of((await call("Execute", request)).result) == '"yes"'
    second = await restart(client, waiter)
    await second.signal(approve, "no", key="k", since=await open_question(client))
    await second.result()

    request.retries = 1

    assert wire.text_of((await call("Execute", request)).result) == '"yes"'


async def test_an_answer_to_a_closed_hook_is_still_refused_after_a_restart(client):
    call = client._connection.call
    await until_explained(await client.start(two_hooks, id="w"), "hook")
    await call("Resume", ResumeRequest(token="first", payload=YES, request_id="once"))
    await until_status(client.run("w"), "completed")
    late = ResumeRequest(token="second", payload=YES, request_id="once")
    with pytest.raises(HookClosed):
        await call("Resume", late)
    await restart(client, waiter)

    with pytest.raises(HookClosed):
        await call("Resume", late)


async def test_a_repeated_execute_is_not_told_of_a_failure_that_a_retry_has_mended(client):
    call = client._connection.call
    args = [wire.of_text('["a"]')]
    request = StartRequest(workflow="chain", id="w", args=args, request_id="once")
    world.down.add("a")
    assert (await call("Execute", request)).HasField("failure")
    world.down.clear()
    await client.run("w").retry()
    await client.run("w").result()

    request.retries = 1

    assert (await call("Execute", request)).status == STATUS_COMPLETED


async def test_a_redelivered_webhook_and_a_repeated_signal_leave_the_next_execution(served):
    await served.worker(triggered)
    client, other = served.client, await served.server()
    await senders.create(client, "placed", "stripe")
    async with httpx.AsyncClient(trust_env=False) as http:

        async def deliver(event, server):
            body = json.dumps({"id": event})
            url = f"{server.http_url}/webhooks/placed"
            (await http.post(url, content=body, headers=senders.stripe(body))).raise_for_status()

        async def approve_over_http(server):
            url = f"{server.http_url}/api/v1/runs/w/signals/approve"
            (await http.post(url, json="yes", headers={"Idempotency-Key": "k"})).raise_for_status()

        await deliver("one", served.main)
        await approve_over_http(served.main)
        await client.run("w").result()
        await deliver("one", other)
        assert (await client.run("w").describe()).executions == 1
        await deliver("two", other)
        for server in (served.main, other):
            await approve_over_http(server)
        assert await was_left_alone(client.run("w"))
        for event in ("one", "two"):
            await deliver(event, served.main)
    assert (await client.run("w").describe()).executions == 2


async def test_a_repeat_finds_its_execution_after_continue_as_new(client):
    call, request = client._connection.call, starting("continuing", 1)
    await call("Start", request)
    await client.run("w").signal(approve, "mine", key="k")
    following = await restart(client, continuing, 1)
    await following.signal(approve, "first")

    assert wire.text_of((await call("Execute", request)).result) == '"mine"'
    await following.signal(approve, "mine", key="k")
    assert await was_left_alone(following)


@pytest.mark.parametrize("is_swept", [False, True])
async def test_a_repeated_answer_leaves_the_next_executions_hook(served, is_swept):
    await served.worker(hooked)
    client = served.client
    await client.start(hooked, id="w")
    await open_question(client)
    await client.resume("pay", "yes", key="k")
    following = await restart(client, hooked)
    await open_question(client)
    if is_swept:
        await retention.sweep(served.main.engine, 0)

    await client.resume("pay", "yes", key="k")
    with pytest.raises(HookClosed):
        await client.resume("pay", "no", key="k")

    await client.resume("pay", "its own", key="new")
    assert await following.result() == "its own"


async def test_a_repeat_whose_execution_was_swept_starts_nothing(served):
    await served.worker(waiter)
    client, request = served.client, starting()
    first = await client._connection.call("Start", request)
    following = await restart(client, waiter)
    await retention.sweep(served.main.engine, 0)

    for method in ("Start", "Execute"):
        with pytest.raises(RunNotFound):
            await client._connection.call(method, request)
    assert first.execution != following._execution
    assert await was_left_alone(following)


@pytest.mark.parametrize("by", ["the parent", "a client"])
async def test_a_repeated_signal_leaves_a_childs_next_execution(client, by):
    call = client._connection.call
    request = SignalRequest(id="w", name="approve", payload=YES, request_id="once")
    first = await client.start(parent, id="p")
    await open_question(client)
    await call("Signal", request)
    await first.result()
    if by == "the parent":
        following = await client.start(parent, id="p", if_ended="restart")
    else:
        following = await restart(client, waiter)
    await open_question(client)

    await call("Signal", request)

    assert await was_left_alone(client.run("w"))
    assert (await first.result(), await following.result()) == ("yes", "its own")


async def test_a_repeated_firing_leaves_the_restart_of_its_id(served):
    await served.worker(waiter)
    client = served.client
    await client.schedule("s", waiter, cron="@yearly")
    url = f"{served.main.http_url}/api/v1/schedules/s/trigger"
    async with httpx.AsyncClient(trust_env=False, headers={"Idempotency-Key": "k"}) as http:
        run = client.run((await http.post(url)).json()["id"])
        await run.signal(approve, "yes")
        await run.result()
        following = await client.start(waiter, id=run.id, if_ended="restart")
        assert (await http.post(url)).json()["id"] == run.id
    assert await was_left_alone(following)
    assert len([it async for it in client.runs()]) == 1


@pytest.mark.parametrize("is_committed", [False, True])
@pytest.mark.parametrize("nth", range(1, 5))
async def test_a_restart_whose_commit_fails_acts_once(served, monkeypatch, nth, is_committed):
    await served.worker(waiter)
    client, runs = served.client, served.main.engine.store.runs
    await (await client.start(waiter, id="w", signal=(approve, "old"), key="old")).result()
    commit, calls = runs.commit, []

    async def failing(*args):
        calls.append(args)
        if len(calls) != nth:
            return await commit(*args)
        if is_committed:
            await commit(*args)
        raise Unavailable("the connection broke")

    monkeypatch.setattr(runs, "commit", failing)
    run = await client.start(waiter, id="w", if_ended="restart", signal=(approve, "new"))

    assert (run.created, await run.result()) == (True, "new")
    assert (await run.describe()).executions == 2
    following = await restart(client, waiter)
    await following.signal(approve, "old", key="old")
    assert await was_left_alone(following)
