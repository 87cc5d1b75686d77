"""Reads a reply as the body of a response in the AI SDK's UI message stream format."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from retoma._client.connection import Connection
from retoma._client.streams import pages_of
from retoma._payloads.ui_stream import KEEP_ALIVE, KEEP_ALIVE_SECONDS, UiStream
from retoma.v1.run_service_pb2 import ReplyPage, ReplyStreamRequest


async def ui_events(connection: Connection, run_id: str, key: str) -> AsyncGenerator[str, None]:
    """Yield a reply's server-sent events, and a comment whenever it has long been silent."""
    request = ReplyStreamRequest(id=run_id, key=key, all=True)
    arrived = asyncio.Queue[ReplyPage | Exception](1)

    async def read() -> None:
        try:
            async with aclosing(pages_of(connection, "ReplyStream", request)) as pages:
                async for page in pages:
                    await arrived.put(page)
        except Exception as error:
            await arrived.put(error)

    stream, reading = UiStream(key), asyncio.create_task(read())
    try:
        yield stream.start()
        while True:
            try:
                async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                    page = await arrived.get()
            except TimeoutError:
                yield KEEP_ALIVE
                continue
            if isinstance(page, Exception):
                # The response has begun, so this is how the browser learns that it is not whole.
                yield stream.cut_off(page)
                raise page
            if events := stream.events_of(page):
                yield events
            if page.HasField("outcome"):
                return
    finally:
        reading.cancel()
