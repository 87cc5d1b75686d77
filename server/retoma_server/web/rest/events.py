"""Serves the stream of a run or a reply as server-sent events."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from aiohttp import web

from retoma._payloads.ui_stream import KEEP_ALIVE, KEEP_ALIVE_SECONDS
from retoma._shared.errors import Unavailable
from retoma.v1.run_service_pb2 import ReplyPage, StreamPage
from retoma_server.api.caller import Caller
from retoma_server.api.channels import as_refusal
from retoma_server.views.json_output import error_json, to_json

EVENT_HEADERS = {"Content-Type": "text/event-stream; charset=utf-8", "X-Accel-Buffering": "no"}

_RETRY = b"retry: 1000\n"


def is_event_source(request: web.Request) -> bool:
    """Return whether the request is for server-sent events alone, as an `EventSource`'s is."""
    return request.headers.get("Accept", "").partition(";")[0].strip() == "text/event-stream"


def come_back_soon(error: Unavailable) -> web.Response:
    """Answer with a stream that ends at once, since an `EventSource` takes a 503 as final."""
    return web.Response(body=_RETRY + f": {error_json(error)}\n".encode(), headers=EVENT_HEADERS)


async def serve_events(
    request: web.Request, caller: Caller, pages: AsyncGenerator[StreamPage | ReplyPage]
) -> web.StreamResponse:
    async with aclosing(pages):
        # Until the first page has come, a refusal can still have its own status.
        first = await anext(pages)
        # An id that is an offset alone is from the first execution.
        suffix = f":{first.execution}" if isinstance(first, StreamPage) and first.is_restart else ""
        response = web.StreamResponse(headers=EVENT_HEADERS)
        await response.prepare(request)
        keeping_alive = asyncio.create_task(keep_alive(response))
        try:
            await response.write(_RETRY + b"\n" + _events(first, suffix))
            async with caller.while_valid():
                async for page in pages:
                    await response.write(_events(page, suffix))
        except (ConnectionError, Unavailable):
            pass  # a reader that is still there reconnects with `Last-Event-ID`
        except Exception as error:
            with suppress(ConnectionError):
                await response.write(_event("refused", error_json(as_refusal(error))))
        finally:
            keeping_alive.cancel()
    return response


async def keep_alive(response: web.StreamResponse) -> None:
    """Write a comment now and then, until cancelled."""
    with suppress(ConnectionError):
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            await response.write(KEEP_ALIVE.encode())


def _events(page: StreamPage | ReplyPage, id_suffix: str) -> bytes:
    events = [
        f"id: {chunk.offset}{id_suffix}\n".encode()
        + _event("reset" if chunk.reset else "chunk", to_json(chunk))
        for chunk in page.chunks
    ]
    if page.HasField("outcome"):
        events.append(_event("end", to_json(page.outcome)))
    return b"".join(events)


def _event(name: str, data: str) -> bytes:
    return f"event: {name}\ndata: {data}\n\n".encode()
