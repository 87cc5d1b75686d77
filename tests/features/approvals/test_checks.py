"""Calls by name skip the SDK's own checks, as a plain gRPC or HTTP caller does."""

import json
import socket
import tracemalloc
from typing import Annotated

import pytest
from pydantic import WithJsonSchema

from retoma import InvalidPayload, Signal, condition, workflow
from retoma._payloads.schemas import accepts
from retoma_server.api.schemas import fits
from retoma_server.core.events import fields_in
from tests.features.approvals.app import SHOUT, YES, Decision, approve, go, rejections
from tests.support.waiting import until


@workflow(signals=[approve, go])
async def waiter(default: Decision, by_handler: bool = False) -> Decision:
    if not by_handler:
        return await approve.receive(timeout="1 day") or default
    heard: list[Decision] = []
    approve.on(heard.append)
    await condition(lambda: heard)
    return heard[0]


async def test_a_refusal_names_the_field_or_the_signals_and_stores_nothing(served):
    client = served.client
    await served.stop(await served.worker(waiter))  # the schemas outlast the worker
    for args, options, problem in [
        ([{"approved": "sure"}], {}, "argument 'default' of waiter .* at 'approved'"),
        ([{}], {}, '"approved" is a required'),
        ([], {}, r"waiter\(default, by_handler\) cannot take 0 arguments"),
        ([YES], {"signal": ("approve", 1)}, "payload of signal 'approve'"),
    ]:
        with pytest.raises(InvalidPayload, match=problem):
            await client.start("waiter", *args, **options)
    assert [run async for run in client.runs()] == []

    run = await client.start(waiter, YES)
    with pytest.raises(InvalidPayload, match=r"signals are approve, go\. Did you mean 'approve'"):
        await run.signal("aprove", YES)
    with pytest.raises(InvalidPayload, match="at 'comment'"):
        await run.signal("approve", {"approved": True, "comment": 7})
    with pytest.raises(InvalidPayload, match="does not fit"):
        await run.signal("approve", None)
    await run.terminate()
    assert "unread" not in [event.kind for event in await run.history()]


@pytest.mark.parametrize("by_handler", [False, True])
async def test_what_only_the_worker_rejects_is_shown_and_the_wait_goes_on(served, by_handler):
    run = await served.client.start(waiter, Decision(approved=False), by_handler)
    await run.signal("approve", SHOUT)
    await served.worker(waiter)
    [reason] = await until(lambda: rejections(run))
    assert "comment" in reason
    assert "do not shout" in reason
    assert "Waiting for signal 'approve'" in (await run.describe()).explanation
    await run.signal(approve, YES)
    assert await run.result() == YES


@pytest.fixture
def address():
    """A listener that fails the test if anybody connected to it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json"
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize("keyword", ["$ref", "$schema", "$dynamicRef"])
def test_neither_server_nor_sdk_fetches_a_schema(address, keyword):
    fits(1, json.dumps({keyword: address}), "it")
    accepts({keyword: address}, b"1")


def test_a_schema_reads_no_file(tmp_path):
    (path := tmp_path / "schema.json").write_text('{"type": "integer"}')
    fits("text", json.dumps({"$ref": path.as_uri()}), "it")
    assert not accepts({"$ref": path.as_uri()}, b"1")


async def test_a_type_whose_schema_points_elsewhere_is_left_to_the_worker(served, address):
    number = Signal("number", Annotated[int, WithJsonSchema({"$dynamicRef": address})])

    @workflow(signals=[number])
    async def remote() -> int:
        return await number.receive()

    await served.worker(remote)
    with pytest.raises(InvalidPayload, match="valid integer"):
        await served.client.start(remote, signal=("number", "seven"))
    run = await served.client.start(remote, signal=("number", 7))
    assert await run.result() == 7


def test_a_long_name_in_an_event_is_not_copied_into_every_field_below_it():
    event = {"id": 1, "x" * 100_000: {str(number): 0 for number in range(900)}}
    tracemalloc.start()
    try:
        assert fields_in(json.dumps(event)) == {"id": "1"}
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()
