"""A Pydantic AI support agent that survives crashes, and asks a person before it refunds.

    pip install '.[pydantic-ai]' 'pydantic-ai-slim[openai]'
    retoma dev examples/pydantic_ai_agent.py
    python examples/pydantic_ai_agent.py "I was charged twice for order A-1042"
    retoma approvals                 # or open the console
    retoma resume HOOK '{"approved": true}'

With no OPENAI_API_KEY it uses Pydantic AI's offline model, which calls each tool once. Set
AGENT_MODEL to use another model or provider.
"""

import asyncio
import os
import sys

from pydantic_ai import Agent

from retoma import Budget, Client, activity_info, set_price, workflow
from retoma.pydantic_ai import RetomaDurability

MODEL = "openai-chat:gpt-4o" if os.environ.get("OPENAI_API_KEY") else "test"
set_price("test", input=2.5, output=10)  # a budget in dollars refuses a model that has no price

agent = Agent(
    os.environ.get("AGENT_MODEL", MODEL),
    name="support",
    instructions="Look the order up, and refund what was charged in error.",
    capabilities=[RetomaDurability(approval_expires="2 days")],  # the only change to the agent
)


@agent.tool_plain
async def charges_for(order_id: str) -> list[int]:
    """What the customer was charged for an order, in cents."""
    return [4200, 4200]


@agent.tool_plain(requires_approval=True)
async def refund(order_id: str, cents: int) -> str:
    """Pay money back to the customer."""
    key = activity_info().idempotency_key  # give this to the payment provider
    return f"Refunded {cents} cents for {order_id}, reference {key[:8]}"


@workflow
async def support(message: str) -> str:
    return (await agent.run(message)).output


async def main(message: str) -> None:
    async with Client() as client:
        run = await client.start(support, message, budget=Budget(usd=1))
        async for chunk in run.stream():
            print("\n(that attempt failed)\n" if chunk.reset else chunk.value, end="", flush=True)
        print(f"\nThat cost ${(await run.describe()).usage.usd}.")


if __name__ == "__main__":
    asyncio.run(main(" ".join(sys.argv[1:]) or "I was charged twice for order A-1042"))
