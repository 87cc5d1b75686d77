"""In the reply to an update, an agent's tool calls show in a browser."""

import asyncio
import json

import pytest
from pydantic_ai import ModelRetry, ToolReturn
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

from retoma import RunCancelled, Update, condition, workflow
from retoma.pydantic_ai import ToolDecision
from tests.features.agents.comparing import durable
from tests.features.agents.provider import calls, says
from tests.support.waiting import until

ask = Update("ask", str, str)


def chat_with(provider, **settings):
    agent = durable(provider.model(), **settings)

    @agent.tool_plain
    async def look(order: int) -> ToolReturn:
        if order == 0:
            raise ModelRetry("private hint")
        return ToolReturn("x" * 100_000 if order == 2 else [4200], metadata="private note")

    @agent.tool_plain(requires_approval=True)
    async def refund(cents: int) -> str:
        return "paid"

    async def answer(text: str) -> str:
        return (await agent.run(text)).output

    @workflow(updates=[ask])
    async def chat(first: str = "") -> None:
        if first:
            await answer(first)
        ask.on(answer)
        await condition(lambda: False)

    return chat


@pytest.mark.slow
async def test_calls_results_and_approvals_show_once_although_each_turn_replays(served, provider):
    provider.replies = [
        calls(("look", {"order": 0})),
        calls(("look", {"order": 1}), ("look", {"order": 2})),
        calls(("refund", {"cents": 1}), ("refund", {"cents": 2})),
        says("done"),
    ]
    await served.worker(chat := chat_with(provider), cache_size=0)
    run = await served.client.start(chat, update=(ask, "go"), key="1")

    body, inputs, results = "", {}, []
    async for text in run.reply("1").ui_stream():
        body += text
        for event in [json.loads(it[6:]) for it in text.splitlines() if it.startswith("data: {")]:
            if event["type"] == "tool-input-available":
                inputs[event["toolCallId"]] = event["input"]
            elif event["type"] == "tool-approval-request":
                approved = inputs[event["toolCallId"]] == {"cents": 1}
                await served.client.resume(event["approvalId"], ToolDecision(approved=approved))
            elif event["type"].startswith("tool-output"):
                result = event.get("output", event.get("errorText", "denied"))
                results.append((*inputs[event["toolCallId"]].popitem(), result))

    *others, (_, _, long) = sorted(results)
    assert others == [
        ("cents", 1, "paid"),
        ("cents", 2, "denied"),
        ("order", 0, "The tool reported an error."),
        ("order", 1, [4200]),
    ]
    assert "xxx" in long and len(long) < 70_000 and "private" not in body
    assert [chunk.value async for chunk in run.reply("1").stream()] == ["done"]


async def test_agents_side_by_side_keep_their_calls_apart_although_the_ids_are_alike(served):
    async def model(messages, _):
        if len(messages) > 1:
            yield "done"
        else:
            args = json.dumps({"cents": int(messages[0].parts[-1].content)})
            yield {0: DeltaToolCall("refund", args, tool_call_id="call_0")}

    agent = durable(FunctionModel(stream_function=model))

    @agent.tool_plain(requires_approval=True)
    async def refund(cents: int) -> int:
        return cents

    async def answer(text: str) -> str:
        await asyncio.gather(*map(agent.run, text.split()))
        return ""

    @workflow(updates=[ask])
    async def chat() -> None:
        ask.on(answer)
        await condition(lambda: False)

    await served.worker(chat, cache_size=0)
    run = await served.client.start(chat, update=(ask, "1 2"), key="1")

    async def both_hooks():
        return len(found := [it async for it in served.client.approvals()]) == 2 and found

    for asked in await until(both_hooks):
        await served.client.resume(asked.token, ToolDecision(approved=True))

    body = "".join([text async for text in run.reply("1").ui_stream()])
    calls = {}
    for event in [json.loads(it[6:]) for it in body.splitlines() if '"toolCallId"' in it]:
        calls.setdefault(event["toolCallId"], {}).update(event)
    assert sorted((it["input"]["cents"], it["output"]) for it in calls.values()) == [(1, 1), (2, 2)]


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"show_tools": False}, {"stream": "thoughts"}, {}])
async def test_no_call_shows_outside_an_update_or_if_the_agent_is_private(
    served, provider, settings
):
    provider.replies = [calls(("look", {"order": 1})), says("one"), says("two")]
    await served.worker(chat := chat_with(provider, **settings))
    run = await served.client.start(chat, "" if settings else "before any update")
    assert await run.update(ask, "go") == ("one" if settings else "two")
    await run.terminate()

    with pytest.raises(RunCancelled):
        await anext(run.stream("tools"))
