"""A gRPC service that stands in for a model. It never answers a prompt with "hang" in it."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import grpc


@dataclass
class Call:
    # The gRPC deadline that came with the call, in seconds from its arrival.
    budget: float | None
    ended_at: float | None = None


class ModelService:
    def __init__(self, port: int = 0) -> None:
        self.calls: list[Call] = []
        complete = grpc.unary_unary_rpc_method_handler(self._complete, bytes.decode)
        service = grpc.method_handlers_generic_handler("example.Model", {"Complete": complete})
        self._server = grpc.aio.server(handlers=[service])
        self.address = f"127.0.0.1:{self._server.add_insecure_port(f'127.0.0.1:{port}')}"

    async def __aenter__(self) -> Self:
        await self._server.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._server.stop(None)

    async def _complete(self, prompt: str, context: grpc.aio.ServicerContext) -> bytes:
        self.calls.append(call := Call(context.time_remaining()))
        try:
            if "hang" in prompt:
                await asyncio.Event().wait()
            return f"an answer to {prompt!r}".encode()
        finally:
            call.ended_at = time.time()


async def serve() -> None:
    async with ModelService(50051) as service:
        print(f"the model service is at {service.address}")
        await asyncio.Event().wait()


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        asyncio.run(serve())
