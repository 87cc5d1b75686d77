"""Closing a client while its calls wait."""

import asyncio
import math
from unittest.mock import AsyncMock

import pytest

from retoma import RetomaError, Signal, workflow
from retoma._client import connection
from retoma._shared.errors import Unavailable
from retoma._shared.sizes import SAFE_BYTES
from retoma.testing import Environment
from tests.support.waiting import until

LARGE = "x" * 2 * SAFE_BYTES


@workflow
async def waiting() -> bool:
    return await Signal("go", bool).receive()


async def assert_told_of_closing(call):
    [error] = await asyncio.gather(call, return_exceptions=True)
    assert type(error) is RetomaError and "the client was closed" in str(error)


async def wary_client(served):
    """A client that sends each large call by itself, as after a proxy has cut its stream."""
    client = await served.connect(served.main)
    client._connection._wary_until = math.inf
    return client


@pytest.mark.parametrize("deadline", [None, 100])
async def test_a_call_raises_an_error_when_its_client_is_closed(served, deadline):
    client = await served.connect(served.main)
    call = asyncio.create_task(client.execute("served_by_nobody", deadline=deadline))
    await until(lambda: served.main.engine.callers.attached)

    await served.stop(client)

    await assert_told_of_closing(call)


@pytest.mark.parametrize(
    ("argument", "deadline"), [("", 100), (LARGE, None)], ids=["timed", "large"]
)
async def test_the_error_is_the_same_if_the_cancelled_run_answers_first(
    served, monkeypatch, argument, deadline
):
    client = await wary_client(served)
    transport = client._connection.transport
    real_call = transport.call

    async def confirm_hang_up_last(method, request, limit):
        reply = await real_call(method, request, limit)
        if method == "HangUp":
            await asyncio.wait([call])
        return reply

    async def is_recorded():
        return [run async for run in served.client.runs()]

    monkeypatch.setattr(transport, "call", confirm_hang_up_last)
    monkeypatch.setattr(connection, "_GOODBYE_SECONDS", 30)
    call = asyncio.create_task(client.execute("served_by_nobody", argument, deadline=deadline))
    await until(is_recorded)

    await served.stop(client)

    await assert_told_of_closing(call)


async def test_a_large_update_fails_and_its_task_is_not_cancelled(served, monkeypatch):
    client = await wary_client(served)
    run = await client.start("served_by_nobody")
    spy = AsyncMock(wraps=client._connection.transport.call)
    monkeypatch.setattr(client._connection.transport, "call", spy)
    call = asyncio.create_task(run.update("ask", LARGE))
    await until(lambda: spy.await_count)

    await served.stop(client)

    await assert_told_of_closing(call)


async def test_a_call_that_joined_a_run_fails_in_the_test_environment_too():
    async with Environment(waiting) as env:
        run = await env.client.start(waiting)
        call = asyncio.create_task(env.client.execute(waiting, id=run.id, deadline=100))
        await env.settle()

        await env.client.close()

        await until(call.done)
        await assert_told_of_closing(call)


async def test_a_closed_client_stops_asking_for_a_late_outcome(served, monkeypatch):
    client = await served.connect(served.main)
    tries = []

    async def fail_late_and_close(method, request, limit):
        if method == "Execute":
            tries.append(request.retries)
            await asyncio.sleep(request.deadline)
            await client.close()
        raise Unavailable("the server is away")

    monkeypatch.setattr(client._connection.transport, "call", fail_late_and_close)

    await assert_told_of_closing(client.execute("served_by_nobody", deadline=0.01))
    assert tries == [0]
