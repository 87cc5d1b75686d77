"""A result that has been paid for is kept, where nothing is lost by that."""

import dataclasses
from collections import Counter
from decimal import Decimal
from typing import Any, Literal

import numpy
import pytest
from anthropic.types import Message, MessageParam, TextBlock, ToolUseBlock
from openai.types.chat import ChatCompletion
from pydantic import BaseModel, Field

from retoma import Retry, RunFailed, activity, workflow
from retoma._payloads.codec import codec_for


class Verdict(BaseModel):
    score: float
    label: Literal["good", "bad"] = "good"


async def seen_by_workflow(cluster, annotation, value):
    """Return an activity's value as its workflow gets it, live or on replay."""
    seen = []

    @activity(retry=Retry(attempts=1))
    async def work() -> annotation:
        return value

    @workflow
    async def flow() -> None:
        seen.append(await work())

    worker = await cluster.worker(flow, work)
    try:
        await cluster.client.execute(flow)
    finally:
        await cluster.stop(worker)
    return seen[-1]


async def test_a_harmless_difference_of_type_costs_nothing(app):
    for annotation, value, expected in [
        (float, numpy.mean([1, 2]), 1.5),
        (int, numpy.int64(7), 7),
        (list[float], numpy.array([0.5, 2]), [0.5, 2.0]),
        (dict[str, bool], {"ok": numpy.True_}, {"ok": True}),
        (Any, {"mean": numpy.float64(1.5)}, {"mean": 1.5}),
        (list[int], (1, 2), [1, 2]),
        (Verdict, {"score": 0.5}, Verdict(score=0.5)),
        (Decimal, 3, Decimal(3)),
        (Any, {"pair": (1, 2), "counts": Counter("a")}, {"pair": (1, 2), "counts": Counter("a")}),
    ]:
        assert repr(await seen_by_workflow(app, annotation, value)) == repr(expected)


async def test_a_result_that_would_lose_something_is_still_refused(served):
    for annotation, value in [
        (int, 1.5),
        (int, "7"),
        (int, True),
        (float, Decimal("0.1")),
        (float, 2**63 + 1),
        (float, numpy.float64("nan")),
        (set[int], [1, 1]),
        (Verdict, {"score": 0.5, "reason": "would be dropped"}),
    ]:
        with pytest.raises(RunFailed, match=r"result of work.*test_results\.py"):
            await seen_by_workflow(served, annotation, value)


async def test_a_providers_reply_that_breaks_its_own_type_is_kept(app):
    choice = {"index": 0, "finish_reason": "eos", "message": {"role": "assistant", "content": "Hi"}}
    sent = {"id": "r", "model": "m", "created": None, "choices": [choice], "vendor": {"a": 1}}
    reply = await seen_by_workflow(app, ChatCompletion, ChatCompletion.model_construct(**sent))
    assert (reply.choices[0].finish_reason, reply.choices[0].message.content) == ("eos", "Hi")
    assert reply.to_dict(warnings=False) == sent


async def test_anthropics_usual_loop_passes_its_content_back(app):
    requests = []

    @activity
    async def ask(messages: list[MessageParam]) -> Message:
        requests.append(messages)
        content = [
            {"type": "text", "text": "Looking"},
            {"type": "tool_use", "id": "t1", "name": "look", "input": {"order": "a"}},
        ]
        usage = {"input_tokens": 1, "output_tokens": 2}
        fields = {"id": "m", "model": "m", "role": "assistant", "type": "message", "usage": usage}
        return Message.model_construct(content=content, stop_reason="tool_use", **fields)

    @workflow
    async def agent() -> int:
        messages: list[MessageParam] = [{"role": "user", "content": "Refund a"}]
        for _ in range(3):
            message = await ask(messages)
            result = {"type": "tool_result", "tool_use_id": message.content[1].id, "content": "ok"}
            messages.append({"role": "assistant", "content": message.content})
            messages.append({"role": "user", "content": [result]})
        return len(messages)

    await app.worker(agent, ask)
    assert await app.client.execute(agent) == 7
    text, use = requests[-1][3]["content"]
    assert (type(text), type(use), use.input) == (TextBlock, ToolUseBlock, {"order": "a"})
    assert requests[-1][4]["content"][0]["tool_use_id"] == "t1"


@dataclasses.dataclass
class Page:
    text: str

    def __post_init__(self):
        self._words = None  # a memo


class Aliased(BaseModel):
    order_id: int = Field(alias="orderId")


def memoised():
    page = Page("a b")
    page._words = 2
    return page


@pytest.mark.parametrize(("kind", "value"), [(Page, memoised()), (Aliased, {"orderId": 1})])
def test_a_memo_or_an_alias_costs_no_result(kind, value):
    codec = codec_for(kind).for_results
    assert codec.decode(codec.encode(value, "it"), "it") in (Page("a b"), Aliased(orderId=1))
