"""Agents of the OpenAI Agents SDK that survive crashes, and ask a person before they refund.

    pip install '.[openai-agents]'
    retoma dev examples/openai_agents_support.py
    python examples/openai_agents_support.py "I was charged twice for order A-1042"
    retoma approvals                 # or open the console
    retoma resume HOOK '{"approved": true}'

It needs no key: a script plays the model. For a real one, set OPENAI_API_KEY and AGENT_MODEL=gpt-4o
where the worker runs.
"""

import asyncio
import json
import os
import sys
from dataclasses import dataclass

from agents import Agent, Model, ModelResponse, RunConfig, RunContextWrapper, Usage, function_tool
from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage

from retoma import Budget, Client, activity_info, openai_agents, workflow


@dataclass
class Case:
    refunded_cents: int = 0


@function_tool
def charges_for(order_id: str) -> list[int]:
    """What the customer was charged for an order, in cents."""
    return [4200, 4200]


@function_tool(needs_approval=True)
async def refund(context: RunContextWrapper[Case], order_id: str, cents: int) -> str:
    """Pay money back to the customer."""
    key = activity_info().idempotency_key  # give this to the payment provider
    context.context.refunded_cents += cents
    return f"Refunded {cents} cents for {order_id}, reference {key[:8]}"


billing = Agent(
    "billing",
    instructions="Look the order up, and refund what was charged in error.",
    tools=[charges_for, refund],
)
triage = Agent("triage", instructions="Hand questions about charges over.", handoffs=[billing])


class Script(Model):
    """Stands in for a model: it makes three calls, and then repeats the last result."""

    CALLS = (
        ("transfer_to_billing", {}),
        ("charges_for", {"order_id": "A-1042"}),
        ("refund", {"order_id": "A-1042", "cents": 4200}),
    )

    async def get_response(self, system_instructions, input, *args, **kwargs) -> ModelResponse:
        results = [item["output"] for item in input if item.get("type") == "function_call_output"]
        if len(results) < len(self.CALLS):
            name, arguments = self.CALLS[len(results)]
            item = ResponseFunctionToolCall(
                type="function_call", call_id=name, name=name, arguments=json.dumps(arguments)
            )
        else:
            content = [{"type": "output_text", "text": results[-1], "annotations": []}]
            item = ResponseOutputMessage(
                type="message", id="1", role="assistant", status="completed", content=content
            )
        return ModelResponse([item], Usage(requests=1, input_tokens=90, output_tokens=10), None)

    def stream_response(self, *args, **kwargs):
        raise NotImplementedError


CONFIG = RunConfig(model=os.environ.get("AGENT_MODEL") or Script(), tracing_disabled=True)


@workflow
async def support(message: str) -> int:
    case = Case()
    # This was Runner.run(triage, ...). The agents themselves are unchanged.
    await openai_agents.run(
        triage, message, context=case, run_config=CONFIG, approval_expires="2 days"
    )
    return case.refunded_cents


async def main(message: str) -> None:
    async with Client() as client:
        run = await client.start(support, message, budget=Budget(tokens=50_000))
        async for chunk in run.stream():
            print("\n(that attempt failed)\n" if chunk.reset else chunk.value, end="", flush=True)
        cents, usage = await run.result(), (await run.describe()).usage
        print(f"\n{cents} cents refunded, {usage.tokens} tokens used")


if __name__ == "__main__":
    asyncio.run(main(" ".join(sys.argv[1:]) or "I was charged twice for order A-1042"))
