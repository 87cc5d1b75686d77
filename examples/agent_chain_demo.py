"""Hang the last of three agents, and show when each level stops: at a deadline, and a hang-up."""

import asyncio
import logging
import os
import socket
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from unittest import mock

import agent_chain
import httpx
import structlog
import uvicorn
from model_service import ModelService

from retoma import Client, RunSummary, Worker
from retoma_server.embedded import EmbeddedPostgres
from retoma_server.server import Server, Settings

BUDGET = 2.0


@dataclass
class Stack:
    http: httpx.AsyncClient
    client: Client
    model: ModelService


@asynccontextmanager
async def running(database_url: str) -> AsyncIterator[Stack]:
    """The model service, a server, a worker and the web app, on free ports of this machine."""
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        model = await enter(ModelService())
        server = await enter(Server(Settings(database_url, port=0, http_port=0)))
        settings = {"MODEL_ADDRESS": model.address, "RETOMA_ADDRESS": server.address}
        settings |= dict.fromkeys(["RETOMA_TOKEN", "RETOMA_NAMESPACE", "RETOMA_TLS"], "")
        stack.enter_context(mock.patch.dict(os.environ, settings))
        client = await enter(Client())
        await enter(Worker(client, agent_chain, grace=0))

        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        web = uvicorn.Server(uvicorn.Config(agent_chain.app, log_config=None))
        serving = asyncio.create_task(web.serve([listener]))
        stack.push_async_callback(asyncio.wait, [serving])
        stack.callback(setattr, web, "should_exit", True)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        http = await enter(httpx.AsyncClient(base_url=url, timeout=60, trust_env=False))
        yield Stack(http, client, model)


async def stopped_levels(client: Client) -> list[RunSummary]:
    """The runs of the latest request, from the top down, once they have all ended."""
    while True:
        levels = []
        async for run in client.runs():
            levels.insert(0, run)
            if run.parent_id is None:
                break
        if all(run.closed_at for run in levels):
            return levels
        await asyncio.sleep(0.05)


async def show_stops(stack: Stack, began: float, what_the_caller_did: str) -> None:
    caller, calls = (time.time(), what_the_caller_did), stack.model.calls
    levels = await stopped_levels(stack.client)
    while not all(call.ended_at for call in calls):  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    lines = [caller]
    lines += [(it.ended_at, f"the model service stopped (it had {it.budget:.2f}s)") for it in calls]
    lines += [(it.closed_at.timestamp(), f"{it.workflow} ended {it.status}") for it in levels]
    for at, text in sorted(lines):
        print(f"  {at - began:6.3f}s  {text}")
    for run in levels[-1:]:
        print(f"           {run.workflow} knows why: {run.reason}")


async def show(database_url: str) -> None:
    async with running(database_url) as stack:
        http, calls = stack.http, stack.model.calls
        print("HTTP -> agent_a -> agent_b -> agent_c -> a gRPC model service. Each allows 30s.")
        print(f"  {(await http.post('/ask?question=hello')).json()['answer']}")

        print(f"\nNow the model hangs, and the caller has {BUDGET:g}s.", flush=True)
        calls.clear()
        began, headers = time.time(), {"Retoma-Budget-Ms": f"{BUDGET * 1000:.0f}"}
        response = await http.post("/ask?question=hang", headers=headers)
        await show_stops(stack, began, f"the caller got {response.status_code}: {response.text}")

        print("\nIt hangs again, and this caller closes the connection.", flush=True)
        calls.clear()
        began, request = time.time(), asyncio.create_task(http.post("/ask?question=hang"))
        while not calls and not request.done():
            await asyncio.wait([request], timeout=0.5)
        request.cancel()
        await show_stops(stack, began, "the caller left")


def main() -> None:
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.WARNING))
    with (
        tempfile.TemporaryDirectory(prefix="retoma-demo-") as directory,
        EmbeddedPostgres(directory) as postgres,
    ):
        asyncio.run(show(postgres.url))


if __name__ == "__main__":
    main()
