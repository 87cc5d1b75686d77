"""An answer that the worker would drop is refused, or else shown with its question."""

from datetime import UTC, datetime, timedelta
from uuid import UUID

import pytest
from pydantic import BaseModel, Field, field_validator

import retoma
from retoma import InvalidPayload, RetomaError, RunNotFound, Signal, condition, other_run, workflow
from tests.features.approvals.app import (
    SHOUT,
    YES,
    Decision,
    approve,
    go,
    questions,
    rejections,
    until_asked,
)
from tests.support.waiting import until

WAYS = ["receive", "handler", "hook"]


async def decide(way):
    if way == "hook":
        return await approve.hook(retoma.run_info().id).receive()
    if way == "receive":
        return await approve.receive()
    heard = []
    approve.on(heard.append)
    await condition(lambda: heard)
    return heard[0]


@workflow(signals=[approve])
async def declared(way: str) -> Decision:
    return await decide(way)


@workflow
async def undeclared(way: str) -> Decision:
    return await decide(way)


async def answer(run, client, way, payload):
    await (client.resume(run.id, payload) if way == "hook" else run.signal("approve", payload))


@pytest.mark.parametrize("flow", [declared, undeclared])
async def test_a_live_worker_refuses_what_a_validator_would_drop(app, flow):
    await app.worker(flow)
    for way in WAYS:
        run = await app.client.start(flow, way)
        asked = await until_asked(app.client, run)
        with pytest.raises(InvalidPayload, match=r"at comment.*do not shout"):
            await answer(run, app.client, way, SHOUT)
        assert await questions(app.client) == [asked]
        await answer(run, app.client, way, YES)
        assert await run.result() == YES
        assert await rejections(run) == []


async def test_a_worker_that_polls_another_server_is_asked_too(served):
    await served.worker(declared)
    other = await served.connect(await served.server())
    run = await other.start(declared, "hook")
    await until_asked(other, run)
    with pytest.raises(InvalidPayload, match="do not shout"):
        await other.resume(run.id, SHOUT)


@pytest.mark.parametrize("way", WAYS)
async def test_with_no_worker_the_question_shows_the_answer_and_keeps_its_place(app, way):
    client, worker = app.client, await app.worker(declared)
    run = await client.start(declared, way)
    asked = await until_asked(client, run)
    later = await client.start(declared, way)
    await until_asked(client, later)
    await app.stop(worker)
    await answer(run, client, way, SHOUT)
    await app.worker(declared)
    await until(lambda: rejections(run))
    first, second = await questions(client)
    assert (first.run_id, first.since, second.run_id) == (run.id, asked.since, later.id)
    assert (first.rejection.answer, second.rejection) == (SHOUT, None)
    assert "do not shout" in first.rejection.reason
    assert "do not shout" in first.rejection.problems["comment"]
    await answer(run, client, way, YES)
    assert await run.result() == YES


@pytest.mark.parametrize("flow", [declared, undeclared])
async def test_a_signal_that_comes_with_a_start_is_refused_like_any_other(app, flow):
    client = app.client
    await app.worker(flow)
    for way in ("receive", "handler"):
        run = await client.start(flow, way)
        await until_asked(client, run)
        with pytest.raises(InvalidPayload, match="do not shout"):
            await client.start(flow, way, id=run.id, signal=("approve", SHOUT))
        await client.start(flow, way, id=run.id, signal=(approve, YES))
        assert await run.result() == YES
        assert await rejections(run) == []


async def test_a_refused_first_signal_starts_no_run(app):
    await app.worker(declared)
    with pytest.raises(InvalidPayload, match="do not shout"):
        await app.client.start(declared, "receive", id="new", signal=("approve", SHOUT))
    with pytest.raises(RunNotFound):
        await app.client.run("new").describe()


@workflow(signals=[approve])
async def listening() -> Decision:
    return await retoma.wait_for_event(approve)


async def test_an_event_that_a_validator_would_drop_is_refused(app):
    await app.worker(listening)
    run = await app.client.start(listening)
    with pytest.raises(InvalidPayload, match="do not shout"):
        await app.client.publish("approve", SHOUT)
    await app.client.publish(approve, YES)
    assert await run.result() == YES
    assert await rejections(run) == []


async def test_a_senders_own_type_does_not_block_the_run(app):
    """With no worker up, a message is known to fit only the schema, whatever its sender checked."""
    client, lax = app.client, Signal("approve", dict)
    await app.stop(await app.worker(declared, listening))
    first = await client.start(declared, "receive", signal=(lax, SHOUT))
    second = await client.start(listening)
    await client.publish(lax, SHOUT)
    await app.worker(declared, listening)
    for run in (first, second):
        await until(lambda run=run: rejections(run))
        assert (await run.describe()).status == "running"


@workflow
async def not_waiting_yet() -> Decision:
    await go.receive()
    return await approve.receive()


@workflow
async def relay(run_id: str) -> str:
    try:
        await other_run(run_id).signal("approve", SHOUT)
    except RetomaError as refusal:
        return str(refusal)
    return "sent"


async def test_a_signal_that_would_be_buffered_is_refused_also_to_a_run(served):
    await served.worker(not_waiting_yet, relay)
    run = await served.client.start(not_waiting_yet)
    await until_asked(served.client, run)
    with pytest.raises(InvalidPayload, match="do not shout"):
        await run.signal("approve", SHOUT)
    assert "do not shout" in await served.client.execute(relay, run.id)


class Delivery(BaseModel):
    when: datetime

    @field_validator("when")
    @classmethod
    def is_ahead(cls, when):
        if when < retoma.now():
            raise ValueError("it is in the past")
        return when


class Parcel(Delivery):
    reference: UUID = Field(default_factory=retoma.uuid4)


deliver, send = Signal("deliver", Delivery), Signal("send", Parcel)


@workflow(signals=[deliver, send])
async def courier() -> int:
    await deliver.receive()
    return (await send.receive()).reference.version


async def test_a_validator_may_use_the_runs_clock_and_a_default_its_random_values(served):
    await served.worker(courier)
    run = await served.client.start(courier)
    await until_asked(served.client, run)
    past, ahead = ((datetime.now(UTC) + timedelta(n)).isoformat() for n in (-1, 1))
    with pytest.raises(InvalidPayload, match="in the past"):
        await run.signal("deliver", {"when": past})
    await run.signal("deliver", {"when": ahead})
    await run.signal("send", {"when": ahead})
    assert await run.result() == 4
