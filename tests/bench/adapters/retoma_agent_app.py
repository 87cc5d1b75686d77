"""Workload G's agent, paused between spans of turns, and written with Pydantic AI."""

from pydantic_ai import Agent, UsageLimits
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from retoma import Signal, activity, emit, workflow
from retoma.pydantic_ai import RetomaDurability

from .. import texts

go_on = Signal("go_on", int)


@activity
async def ask_model(conversation: list[str]) -> str:
    """The usual worker lacks this one, so all its traffic passes the counter."""
    return texts.reply_to(conversation)


@workflow(signals=[go_on])
async def paced_agent() -> int:
    conversation = []
    while turns := await go_on.receive():
        for _ in range(turns):
            conversation.append(await ask_model(conversation))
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
