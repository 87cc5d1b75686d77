"""Workload G's agent, paused between spans of turns, and written with Pydantic AI."""

from pydantic_ai import Agent, UsageLimits
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from retoma import Signal, emit, workflow
from retoma.pydantic_ai import RetomaDurability

from .. import texts
from .retoma_app import call_model

go_on = Signal("go_on", int)


@workflow(signals=[go_on])
async def paced_agent() -> int:
    conversation = []
    while turns := await go_on.receive():
        for _ in range(turns):
            conversation.append(await call_model(conversation))
        await emit(len(conversation))
    return texts.count_right(conversation)


async def reply(messages, _):
    if (turn := len(messages) // 2 + 1) == texts.TURNS:
        return ModelResponse([TextPart(str(turn))])
    return ModelResponse([TextPart(texts.text(4096)), ToolCallPart("look_up", {})])


async def look_up() -> str:
    return "found"


_agent = Agent(
    FunctionModel(reply), name="bench", tools=[look_up], capabilities=[RetomaDurability()]
)


async def talk() -> int:
    return int((await _agent.run("Go.", usage_limits=UsageLimits(request_limit=None))).output)


framework_agent = workflow(name="framework_agent")(talk)
