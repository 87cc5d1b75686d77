"""A local server that speaks OpenAI's chat protocol, for the real client to call."""

import asyncio
import json
from dataclasses import dataclass, field

from aiohttp import web


@dataclass
class Reply:
    """`parts` are texts to stream, and events to wait for between them."""

    parts: list = field(default_factory=list)
    calls: list = field(default_factory=list)
    status: int = 200


def says(*parts):
    return Reply(parts=list(parts))


def calls(*names_and_args):
    return Reply(calls=list(names_and_args))


class Provider:
    """Gives `replies` in order, one for each request. A request too many is refused."""

    def __init__(self):
        self.replies = []
        self.requests = []
        self.headers = []
        self.hung_up = asyncio.Event()

    async def __aenter__(self):
        app = web.Application(client_max_size=2**26)
        app.router.add_post("/v1/chat/completions", self._complete)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"
        self.env = {"OPENAI_BASE_URL": self.url, "OPENAI_API_KEY": "none"}
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    def tool_results(self, request=-1):
        return [m["content"] for m in self.requests[request]["messages"] if m["role"] == "tool"]

    async def _complete(self, request):
        self.requests.append(body := await request.json())
        self.headers.append(request.headers)
        reply = self.replies.pop(0) if self.replies else Reply(status=400)
        if reply.status != 200:
            # The client's own retries are told to stay out of it.
            headers = {"retry-after-ms": "10", "x-should-retry": "false"}
            error = {"error": {"message": "refused"}}
            return web.json_response(error, status=reply.status, headers=headers)
        tool_calls = [
            {
                "index": index,
                "id": f"call_{len(self.requests)}_{index}",
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(args)},
            }
            for index, (name, args) in enumerate(reply.calls)
        ]
        finish = "tool_calls" if tool_calls else "stop"
        if not body.get("stream"):
            message = {"role": "assistant", "content": "".join(reply.parts)}
            message |= {"tool_calls": tool_calls} if tool_calls else {}
            return web.json_response(_frame("chat.completion", finish, message=message))
        try:
            return await _stream(request, reply.parts, tool_calls, finish)
        except asyncio.CancelledError:
            self.hung_up.set()
            raise


async def _stream(request, parts, tool_calls, finish):
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)

    async def send(finish=None, **delta):
        frame = _frame("chat.completion.chunk", finish, delta=delta)
        await response.write(f"data: {json.dumps(frame)}\n\n".encode())

    for part in parts:
        await (send(content=part) if isinstance(part, str) else part.wait())
    for call in tool_calls:
        await send(tool_calls=[call])
    await send(finish)
    await response.write(b"data: [DONE]\n\n")
    return response


def _frame(kind, finish, **choice):
    usage = {"prompt_tokens": 5, "completion_tokens": 2, "total_tokens": 7}
    return {
        "id": "reply",
        "object": kind,
        "created": 1,
        "model": "gpt-4o",
        "choices": [{"index": 0, "finish_reason": finish, **choice}],
        "usage": usage if finish else None,
    }
