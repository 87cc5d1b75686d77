"""A stream that the server ends must end for its client too, whatever was being written."""

import asyncio
from contextlib import asynccontextmanager

import grpc
import pytest

from retoma import RunNotFound, Unauthenticated, Unavailable
from retoma.v1.run_service_pb2 import Calls, StreamPage, StreamRequest
from retoma.v1.run_service_pb2_grpc import RunServiceStub
from retoma_server.api.caller import Caller
from retoma_server.api.channels import CallChannel
from retoma_server.api.router import Api
from retoma_server.rpc import handlers
from tests.support.proxy import LossyTransport
from tests.support.waiting import until


async def test_a_refusal_during_the_first_reply_reaches_the_client(served, monkeypatch):
    async def refuse(_):
        await asyncio.sleep(0)  # the reply's write begins, and cannot end in this one pass
        raise Unavailable("the database was lost")

    monkeypatch.setattr(CallChannel, "take", lambda channel, *_: channel._reply(1, Calls()))
    monkeypatch.setattr(handlers, "after_the_work", refuse)
    duplex = served.client._connection.transport.duplex("Session")

    async def read_all():
        while True:
            await duplex.read()

    await duplex.write(Calls())
    with pytest.raises(Unavailable, match="the database was lost"):
        await asyncio.wait_for(read_all(), 10)


async def test_a_refusal_during_a_streams_first_page_reaches_the_client(served, monkeypatch):
    @asynccontextmanager
    async def revoked():
        try:
            async with asyncio.timeout(0):  # cancels the first write as soon as it waits
                yield
        except TimeoutError:
            raise Unauthenticated("the token was revoked") from None

    async def pages(*_):
        while True:
            yield StreamPage()

    async def identify(*_):
        return Caller("default", while_valid=revoked)

    monkeypatch.setattr(Api, "identify", identify)
    monkeypatch.setattr(Api, "call", pages)
    async with grpc.aio.insecure_channel(served.main.address) as channel:
        with pytest.raises(grpc.RpcError, match="the token was revoked"):
            async for _ in RunServiceStub(channel).Stream(StreamRequest(id="r"), timeout=10):
                pass


@pytest.mark.parametrize("is_heard", [True, False])
async def test_closing_waits_only_for_a_hang_up_that_may_be_unheard(served, is_heard):
    client = await served.connect(served.main)
    sent = LossyTransport.around(client).sent
    run = await client.start("unserved")
    waiting = asyncio.create_task(run.result())
    await until(lambda: sent["Result"])
    waiting.cancel()
    await asyncio.wait([waiting])
    if is_heard:
        with pytest.raises(RunNotFound):
            await client.run("other").describe()

    before = sent["Session"]
    await client.close()
    assert (sent["Session"] == before) == is_heard
