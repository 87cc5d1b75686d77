"""A FastAPI endpoint in front of three agents, the last of which calls a gRPC service.

Each agent gives the next 30 seconds, but none gets more than the HTTP caller has left, and all of
them stop when that caller goes. After `pip install fastapi uvicorn`, from the repository's root,
each in its own terminal:

    python examples/model_service.py
    retoma dev examples/agent_chain.py
    uvicorn --app-dir examples agent_chain:app
    curl -X POST 'localhost:8000/ask?question=hello'
    curl -X POST 'localhost:8000/ask?question=hang' -H 'Retoma-Budget-Ms: 2000'
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc
from fastapi import FastAPI, HTTPException, Request

from retoma import Client, RunFailed, activity, resource, workflow
from retoma.propagation import DeadlineMiddleware, grpc_interceptors


@resource
async def model() -> AsyncIterator[grpc.aio.Channel]:
    address = os.environ.get("MODEL_ADDRESS", "127.0.0.1:50051")
    # The interceptors give each call the time left as its gRPC deadline.
    async with grpc.aio.insecure_channel(address, interceptors=grpc_interceptors()) as channel:
        yield channel


@activity(timeout=30)
async def ask_model(prompt: str) -> str:
    complete = model.get().unary_unary("/example.Model/Complete", str.encode, bytes.decode)
    return await complete(prompt)


@workflow
async def agent_c(task: str) -> str:
    return await ask_model(task)


@workflow
async def agent_b(topic: str) -> str:
    return await agent_c.options(deadline=30)(f"look up {topic}")


@workflow
async def agent_a(question: str) -> str:
    notes = await agent_b.options(deadline=30)(question)
    return f"Here is what I found: {notes}"


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Client]]:
    async with Client() as client:
        yield {"retoma": client}


app = FastAPI(lifespan=lifespan)
# Takes up the caller's budget, answers 504 when it ends, and cancels a handler whose caller left.
app.add_middleware(DeadlineMiddleware, default=25, limit=60)


@app.post("/ask")
async def ask(question: str, request: Request) -> dict[str, str]:
    client: Client = request.state.retoma
    try:
        return {"answer": await client.execute(agent_a, question)}
    except RunFailed as error:
        # An agent that lets a DeadlineExceeded escape has failed, before the caller's own deadline.
        late = error.type == "DeadlineExceeded"
        raise HTTPException(504 if late else 502, "the agents could not answer") from error
