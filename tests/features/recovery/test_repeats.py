"""A call that is repeated after its id was restarted has one effect, and gets its own answer."""

import asyncio
from contextlib import aclosing
from functools import partial

import httpx
import pytest

import retoma
from retoma import AlreadySent, RunExists, RunNotFound, Update, condition, emit, workflow
from retoma._client.connection import Connection
from retoma._payloads import wire
from retoma._shared.errors import Unavailable
from retoma.v1.history_pb2 import STATUS_CANCELLED
from retoma.v1.run_service_pb2 import (
    IF_ENDED_RESTART,
    IF_ENDED_REUSE,
    ForkRequest,
    RetryRequest,
    RunRequest,
    SignalRequest,
    StartRequest,
)
from retoma_server.engine.services.outbox import OutboxRelay
from tests.features.recovery.app import approve, chain, do, failed, waiter
from tests.support.dumps import sql
from tests.support.event_streams import events
from tests.support.waiting import until, until_status

tell = Update("tell", str, str)
YES = wire.of_text('"yes"')
MESSAGES = {
    "nothing": {},
    "a signal": {"signal": "approve", "signal_payload": YES},
    "a signal with a key": {"signal": "approve", "signal_payload": YES, "key": "k"},
    "an update": {"update": "tell", "update_payload": YES, "key": "k"},
}


@workflow(signals=[approve], updates=[tell])
async def listener(name: str) -> str:
    heard = []

    def hear(text: str) -> str:
        heard.append(text)
        return text

    approve.on(hear)
    tell.on(hear)
    await condition(lambda: heard)
    return f"{name}: {heard[0]}"


@workflow
async def talker(name: str) -> None:
    await emit(f"{name} 1")
    await approve.receive()
    await emit(f"{name} 2")


@workflow
async def approver(run_id: str) -> None:
    await retoma.other_run(run_id).signal(approve, "yes")


def starting(name, **more):
    args = [wire.of_text(f'"{name}"')]
    return StartRequest(workflow="listener", id="w", args=args, request_id="once", **more)


async def restart(client, flow, *args):
    await until_status(client.run("w"), "completed")
    return await client.start(flow, *args, id="w", if_ended="restart")


async def was_left_alone(run):
    await run.signal(approve, "its own")
    return (await run.result()).endswith("its own")


@pytest.mark.parametrize("method", ["Start", "Execute"])
async def test_the_repeat_of_a_call_that_joined_an_open_run_restarts_nothing(client, method):
    run = await client.start(waiter, id="w")
    call = client._connection.call
    request = StartRequest(workflow="waiter", id="w", if_ended=IF_ENDED_RESTART, request_id="once")
    await call("Start", request)
    await run.cancel()
    await until_status(run, "cancelled")

    request.retries = 1
    async with asyncio.timeout(10):
        answer = await call(method, request)

    assert (await run.describe()).status == "cancelled"
    assert not answer.created if method == "Start" else answer.status == STATUS_CANCELLED


@pytest.mark.parametrize("has_joined", [False, True])
async def test_a_late_repeat_is_told_the_outcome_of_its_own_execution(client, has_joined):
    call = client._connection.call
    request = StartRequest(workflow="waiter", id="w", if_ended=IF_ENDED_RESTART, request_id="once")
    if has_joined:
        await client.start(waiter, id="w")
    await call("Start", request)
    await client.run("w").cancel()
    await until_status(client.run("w"), "cancelled")
    for name in "ab":
        await client.execute(chain, [name], id="w", if_ended="restart")

    request.retries = 1

    assert (await call("Execute", request)).status == STATUS_CANCELLED


@pytest.mark.parametrize("if_ended", [IF_ENDED_REUSE, IF_ENDED_RESTART])
@pytest.mark.parametrize("message", MESSAGES)
@pytest.mark.parametrize("next_name", ["mine", "theirs"])
async def test_a_repeated_start_finds_the_execution_that_it_made(
    client, if_ended, message, next_name
):
    call, request = (
        client._connection.call,
        starting("mine", if_ended=if_ended, **MESSAGES[message]),
    )
    await call("Start", request)
    if message == "nothing":
        await client.run("w").signal(approve, "yes")
    following = await restart(client, listener, next_name)

    request.retries = 1
    async with asyncio.timeout(10):
        assert (await call("Start", request)).created
        assert wire.text_of((await call("Execute", request)).result) == '"mine: yes"'
    assert await was_left_alone(following)


@pytest.mark.parametrize("if_ended", [IF_ENDED_REUSE, IF_ENDED_RESTART])
@pytest.mark.parametrize("message", list(MESSAGES)[1:])
async def test_a_repeated_start_finds_the_execution_that_took_its_message(
    client, if_ended, message
):
    call, request = (
        client._connection.call,
        starting("mine", if_ended=if_ended, **MESSAGES[message]),
    )
    await client.start(listener, "mine", id="w")
    await call("Start", request)
    following = await restart(client, listener, "mine")

    request.retries = 1
    async with asyncio.timeout(10):
        assert wire.text_of((await call("Execute", request)).result) == '"mine: yes"'
    assert await was_left_alone(following)


@pytest.mark.parametrize(
    "other",
    [
        starting("other", **MESSAGES["a signal"]),
        starting("mine", signal="approve", signal_payload=wire.of_text('"no"')),
        starting("mine", **MESSAGES["an update"]),
    ],
    ids=["input", "payload", "message"],
)
@pytest.mark.parametrize("is_restarted", [False, True])
async def test_a_request_id_is_refused_with_other_values(client, other, is_restarted):
    call = client._connection.call
    await call("Start", starting("mine", if_ended=IF_ENDED_RESTART, **MESSAGES["a signal"]))
    await until_status(client.run("w"), "completed")
    if is_restarted:
        await restart(client, listener, "theirs")

    other.if_ended = IF_ENDED_RESTART
    with pytest.raises(AlreadySent, match="other values"):
        await call("Start", other)


async def test_a_call_that_has_outlasted_its_key_restarts_nothing(served):
    await served.worker(listener)
    call, request = served.client._connection.call, starting("mine", if_ended=IF_ENDED_RESTART)
    await call("Start", request)
    await served.client.run("w").signal(approve, "yes")
    await until_status(served.client.run("w"), "completed")
    await sql(served.database_url, "DELETE FROM retoma.receipts")
    other = await served.connect(await served.server())

    async with asyncio.timeout(10):
        outcome = await other._connection.call("Execute", request)

    assert wire.text_of(outcome.result) == '"mine: yes"'


@pytest.mark.parametrize("kind", ["plain", "with a key", "an answer"])
async def test_a_repeated_signal_does_not_approve_the_next_execution(client, kind):
    call = client._connection.call
    await client.start(waiter, id="w")
    request = SignalRequest(id="w", name="approve", payload=YES, request_id="once")
    if kind == "with a key":
        request.key, request.refuse_repeat = "k", True
    if kind == "an answer":
        [wait] = await until(lambda: waits_of(client))
        request.since = wait.since
    await call("Signal", request)
    following = await restart(client, waiter)

    await call("Signal", request)

    assert await was_left_alone(following)


async def waits_of(client):
    return (await client._connection.call("Describe", RunRequest(id="w"))).waits


async def test_a_signals_key_is_still_refused_with_another_payload(client):
    call = client._connection.call
    await client.start(waiter, id="w")
    request = SignalRequest(id="w", name="approve", payload=YES, key="k", require_same=True)
    await call("Signal", request)
    await restart(client, waiter)

    request.payload.CopyFrom(wire.of_text('"no"'))
    with pytest.raises(AlreadySent, match="other values"):
        await call("Signal", request)


async def test_a_workflows_signal_that_is_delivered_again_stays_with_its_execution(
    client, monkeypatch
):
    deliveries, deliver = [], OutboxRelay._apply

    async def noting(*delivery):
        deliveries.append(delivery)
        await deliver(*delivery)

    monkeypatch.setattr(OutboxRelay, "_apply", noting)
    await client.start(waiter, id="w")
    await client.execute(approver, "w")
    following = await restart(client, waiter)

    await deliver(*deliveries[0])

    assert await was_left_alone(following)


async def test_a_starts_handle_gives_the_result_and_stream_of_its_own_execution(client):
    mine = await client.start(chain, ["a"], id="w")
    await restart(client, chain, ["b"])
    talk = await restart(client, talker, "mine")
    await talk.signal(approve, "yes")
    await (await restart(client, chain, ["c"])).result()

    assert await mine.result() == ["A"]
    assert [it.value async for it in talk.stream()] == ["mine 1", "mine 2"]
    assert [it async for it in talk.stream(after="end")] == []
    assert await client.run("w").result() == ["C"]

    await mine.delete()
    await client.execute(chain, ["d"], id="w")
    assert await mine.result() == ["D"]  # as with every other call of a deleted run's handle
    assert [it async for it in talk.stream()] == []
    await restart(client, chain, ["e"])
    with pytest.raises(RunNotFound, match="deleted"):
        await mine.result()


async def test_a_stream_that_is_cut_goes_on_with_the_same_execution(client, monkeypatch):
    run = await client.start(talker, "mine", id="w")
    stream = Connection.stream

    async def cut_after_a_chunk(*call):
        monkeypatch.undo()
        async with aclosing(stream(*call)) as pages:
            yield await anext(pages)
            yield await anext(pages)
        await run.signal(approve, "yes")
        await (await restart(client, talker, "theirs")).signal(approve, "yes")
        raise Unavailable("cut")

    monkeypatch.setattr(Connection, "stream", cut_after_a_chunk)

    assert [it.value async for it in client.run("w").stream()] == ["mine 1", "mine 2"]


async def test_over_http_a_start_names_its_execution(served):
    await served.worker(chain, do)
    server = await served.server()
    base = f"http://127.0.0.1:{server.http_port}/api/v1/runs"
    async with httpx.AsyncClient(trust_env=False) as http:
        start = {"workflow": "chain", "id": "w", "args": [["a"]]}
        mine = {"execution": (await http.post(base, json=start)).json()["execution"]}
        await (await restart(served.client, chain, ["b"])).result()
        await served.client.execute(chain, ["c"], id="another")

        for path in ("w", "w/result"):
            assert (await http.get(f"{base}/{path}", params=mine)).json()["result"] == ["A"]
        assert (await http.get(f"{base}/another/result", params=mine)).status_code == 404
        assert (await http.get(f"{base}/w/result?execution=1st")).status_code == 404


async def test_a_repeat_of_a_call_without_an_id_is_for_the_first_execution(client):
    call = client._connection.call
    request = StartRequest(workflow="waiter", request_id="once")
    run = client.run((await call("Start", request)).id)
    await run.signal(approve, "yes")
    await run.result()
    await client.start(waiter, id=run.id, if_ended="restart", signal=(approve, "no"))

    request.retries = 1

    assert wire.text_of((await call("Execute", request)).result) == '"yes"'


async def test_a_repeated_fork_finds_the_execution_that_it_made(client):
    call = client._connection.call
    await client.execute(chain, ["a"], id="source")
    request = ForkRequest(id="source", step=1, new_id="w", request_id="once")
    forked = await call("Fork", request)
    await restart(client, chain, ["b"])

    assert (await call("Fork", request)).execution == forked.execution != ""


async def test_a_repeated_retry_leaves_the_next_execution_alone(client):
    call, request = client._connection.call, RetryRequest(id="w", request_id="once")
    run = await failed(client, chain, ["a"], at=["a"], id="w")
    first = await call("Retry", request)
    await run.result()
    await failed(client, chain, ["b"], at=["b"], id="w", if_ended="restart")

    assert await call("Retry", request) == first
    assert (await client.run("w").describe()).status == "failed"


async def test_the_repeat_of_a_retry_that_was_not_needed_retries_nothing(client):
    call, request = client._connection.call, RetryRequest(id="w", request_id="once")
    await client.execute(chain, ["a"], id="w")
    assert not (await call("Retry", request)).retried
    await failed(client, chain, ["b"], at=["b"], id="w", if_ended="restart")

    assert not (await call("Retry", request)).retried


async def open_question(client):
    """Wait for the one open approval, and return its `since`."""

    async def asked():
        return [it.since async for it in client.approvals()]

    [since] = await until(asked)
    return since


async def answered_and_restarted(client):
    """Answer a run with the key "k". Return that question's `since`, and the id's next run."""
    first = await client.start(waiter, id="w")
    await first.signal(approve, "yes", key="k", since=(since := await open_question(client)))
    return since, await restart(client, waiter)


async def test_a_key_that_answered_one_question_can_answer_the_next_executions(client):
    earlier, second = await answered_and_restarted(client)
    later = await open_question(client)

    await second.signal(approve, "yes", key="k", since=earlier)
    await second.signal(approve, "no", key="k", since=later)

    async with asyncio.timeout(10):
        assert await second.result() == "no"


async def test_a_repeated_execute_that_had_joined_gets_its_own_outcome(served):
    await served.worker(waiter)
    client, callers = served.client, served.main.engine.callers
    call = client._connection.call
    request = StartRequest(workflow="waiter", id="w", request_id="once")
    run = await client.start(waiter, id="w")
    joined = asyncio.create_task(call("Execute", request))
    await until(lambda: run._execution in [key.hex() for key, _ in callers.attached.values()])
    await run.signal(approve, "mine")
    await joined
    await client.start(waiter, id="w", if_ended="restart", signal=(approve, "theirs"))

    request.retries = 1

    assert wire.text_of((await call("Execute", request)).result) == '"mine"'


@pytest.mark.parametrize(
    ("flow", "if_ended"), [(talker, "reuse"), (talker, "restart"), (listener, "reuse")]
)
async def test_a_used_key_does_not_hide_that_an_id_is_anothers(client, flow, if_ended):
    await client.start(listener, "first", id="w", signal=(approve, "yes"), key="k")
    await (await restart(client, chain, ["a"])).result()

    with pytest.raises(RunExists):
        await client.start(flow, "x", id="w", signal=(approve, "no"), key="k", if_ended=if_ended)


@pytest.mark.parametrize("earlier_runs", [0, 1])
async def test_an_event_source_that_reconnects_stays_with_its_execution(served, earlier_runs):
    await served.worker(talker)
    client, url = served.client, f"{served.main.http_url}/api/v1/runs/w/streams/default"
    talk = partial(client.start, talker, id="w", if_ended="restart", signal=(approve, "yes"))
    for name in ["earlier"] * earlier_runs + ["mine"]:
        await (await talk(name)).result()

    async with httpx.AsyncClient(trust_env=False) as http:
        whole = [it async for it in events(await http.get(url))]
        for name in ("theirs", "the last"):
            await (await talk(name)).result()
        resumed = await http.get(url, headers={"Last-Event-ID": whole[0][1]})
        afresh = await http.get(url, headers={"Last-Event-ID": "0"})

    assert [data.get("value") for *_, data in whole] == ["mine 1", "mine 2", None]
    assert [it async for it in events(resumed)] == whole[1:]
    assert (await anext(events(afresh)))[2]["value"] == "the last 1"


async def test_a_key_that_answered_a_question_sends_no_plain_signal_to_the_next_execution(client):
    _, second = await answered_and_restarted(client)

    await second.signal(approve, "yes", key="k")

    assert await was_left_alone(second)
