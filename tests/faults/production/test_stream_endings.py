"""A stream that the server ends must end for its client too, whatever was being written."""

import asyncio

import pytest

from retoma import Unavailable
from retoma.v1.run_service_pb2 import Calls
from retoma_server.api.channels import CallChannel
from retoma_server.rpc import handlers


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
