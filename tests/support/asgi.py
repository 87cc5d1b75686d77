"""Serves a FastAPI app over real HTTP, in the test's own process."""

import asyncio
from contextlib import asynccontextmanager

import uvicorn

from tests.support.waiting import until


@asynccontextmanager
async def serving(app):
    """Yield the app's URL."""
    config = uvicorn.Config(app, port=0, log_config=None, ws="none", timeout_graceful_shutdown=0.1)
    server = uvicorn.Server(config)
    running = asyncio.create_task(server.serve())
    try:
        await until(lambda: server.started)
        yield f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
    finally:
        server.should_exit = True
        await running
