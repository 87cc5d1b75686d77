"""A LangGraph graph that survives crashes, and asks a person before it refunds. It needs no key.

    pip install '.[langgraph]'
    retoma dev examples/langgraph_refund.py
    python examples/langgraph_refund.py
    retoma approvals                 # or open the console
    retoma resume HOOK true

The graph's checkpoints are in memory, and are lost with the worker. To keep them, install
langgraph-checkpoint-postgres and psycopg[binary], and set CHECKPOINTS_URL to a Postgres database.
"""

import asyncio
import itertools
import os
from typing import TypedDict

from langchain_core.language_models import GenericFakeChatModel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt

from retoma import Client, activity_info, resource, run_info, workflow
from retoma.langgraph import invoke

# Put a real model here, such as ChatOpenAI(model="gpt-4o", max_retries=0).
model = GenericFakeChatModel(messages=itertools.repeat("This order was charged twice."))


class Case(TypedDict, total=False):
    order_id: str
    finding: str
    cents: int
    outcome: str


async def investigate(case: Case) -> Case:
    reply = await model.ainvoke(f"Order {case['order_id']} has two charges of 4200 cents. Why?")
    return {"finding": reply.text, "cents": 4200}


async def refund(case: Case) -> Case:
    question = f"Refund {case['cents']} cents for order {case['order_id']}?"
    if not interrupt(question, response_schema=bool):
        return {"outcome": "Not refunded"}
    key = activity_info().idempotency_key  # give this to the payment provider
    return {"outcome": f"Refunded {case['cents']} cents, reference {key[:8]}"}


builder = StateGraph(Case).add_sequence([investigate, refund]).add_edge(START, "investigate")


@resource
async def refunds():
    """An async checkpointer needs the worker's event loop, so each worker compiles the graph."""
    if url := os.environ.get("CHECKPOINTS_URL"):
        from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver

        async with AsyncPostgresSaver.from_conn_string(url) as saver:
            await saver.setup()
            yield builder.compile(saver)
    else:
        yield builder.compile(InMemorySaver())


@workflow
async def complaint(order_id: str) -> str:
    config = {"configurable": {"thread_id": run_info().id}}
    case = await invoke(refunds, {"order_id": order_id}, config, approval_expires="2 days")
    return case["outcome"]


async def main() -> None:
    async with Client() as client:
        run = await client.start(complaint, "A-1042")
        async for chunk in run.stream():
            print("\n(that attempt failed)\n" if chunk.reset else chunk.value, end="", flush=True)
        print(f"\n{await run.result()}")


if __name__ == "__main__":
    asyncio.run(main())
