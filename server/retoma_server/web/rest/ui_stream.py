"""Serves a reply in the AI SDK's UI message stream format."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from aiohttp import web

from retoma._payloads.ui_stream import UiStream
from retoma.v1.run_service_pb2 import ReplyPage, ReplyStreamRequest
from retoma_server.api.channels import as_refusal
from retoma_server.web.access import API, identify, path_values
from retoma_server.web.rest.events import EVENT_HEADERS, keep_alive

PATH = "/runs/{id}/replies/{key}/ui"


async def serve_ui_stream(request: web.Request) -> web.StreamResponse:
    """Send the whole message from its start, as the AI SDK expects also when it resumes."""
    caller, named = await identify(request), path_values(request)
    asked = ReplyStreamRequest(id=named["id"], key=named["key"], all=True)
    pages: AsyncGenerator[ReplyPage] = request.app[API].call("ReplyStream", caller, asked)
    async with aclosing(pages):
        # Until the empty first page has come, a refusal can still have its own status.
        await anext(pages)
        headers = {**EVENT_HEADERS, "X-Vercel-AI-UI-Message-Stream": "v1"}
        response, stream = web.StreamResponse(headers=headers), UiStream(asked.key)
        await response.prepare(request)
        keeping_alive = asyncio.create_task(keep_alive(response))
        try:
            await response.write(stream.start().encode())
            async with caller.while_valid():
                async for page in pages:
                    if events := stream.events_of(page):
                        await response.write(events.encode())
        except Exception as error:
            if not isinstance(error, ConnectionError):
                as_refusal(error)  # which logs it, if it is unexpected
            with suppress(ConnectionError):
                await response.write(stream.cut_off(error).encode())
        finally:
            keeping_alive.cancel()
    return response
