"""Each attempt is one request, and only a whole reply counts."""

import asyncio

import openai
import pytest
from agents import (
    Agent,
    Model,
    ModelBehaviorError,
    ModelResponse,
    ModelSettings,
    ModelTimeoutError,
    RunConfig,
    Usage,
    function_tool,
    trace,
)
from openai.types.responses import ResponseOutputMessage

from retoma import ActivityError, DeadlineExceeded, Retry, RunCancelled
from tests.features.agents.provider import Reply, calls, says
from tests.features.openai_agents.comparing import both_apis, error_of, output_of
from tests.support.waiting import until_status


@both_apis
async def test_an_error_that_may_pass_is_retried_by_the_step_alone(bench, api):
    agent = Agent("a", model=bench.model(api))
    replies = Reply(status=429), Reply(status=500), says("ok")
    assert await bench.inside(output_of(agent), *replies) == "ok"
    assert [it["x-stainless-retry-count"] for it in bench.provider.headers] == ["0"] * 3
    assert [it.attempt for it in await bench.run.history() if it.kind == "result"] == [3]


async def test_the_last_error_has_the_sdks_own_class(bench):
    agent = Agent("a", model="gpt-4o")
    error = await bench.inside(error_of(agent), *[Reply(status=429)] * 4)
    assert type(error) is openai.RateLimitError and len(bench.provider.requests) == 3
    assert (error.status_code, error.code, error.request_id) == (429, "e429", "req_1")
    assert error.response.headers["retry-after-ms"] == "10"


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        (Reply(status=401), openai.AuthenticationError),
        (Reply(status=429, code="insufficient_quota"), openai.RateLimitError),
        (says("half", at_limit=True), ModelBehaviorError),
    ],
)
@pytest.mark.slow
async def test_an_error_that_would_come_again_is_not_retried(bench, reply, kind):
    error = await bench.inside(error_of(Agent("a", model=bench.model())), reply, says("ok"))
    assert type(error) is kind and len(bench.provider.requests) == 1


@both_apis
@pytest.mark.parametrize("stream", ["default", None])
@pytest.mark.slow
async def test_a_broken_reply_is_retried_and_its_calls_are_not_made(bench, api, stream):
    paid = []

    @function_tool
    def pay() -> str:
        paid.append(1)
        return "paid"

    faults = ["cut", "torn", "reset", "failed", "empty", "dropped"]
    broken = [Reply(parts=["Pay"], calls=[("pay", {})], fault=fault) for fault in faults]
    agent = Agent("a", model=bench.model(api), tools=[pay])
    patient = {"retry": Retry(attempts=7, first_delay=0.01, backoff=1)}
    scene = output_of(agent, stream=stream, model_steps=patient)
    assert await bench.inside(scene, *broken, says("ok")) == "ok"
    assert not paid and len(bench.provider.requests) == 7
    assert (await bench.text())[-2:] == ([None, "ok"] if stream else [])


@both_apis
async def test_text_arrives_before_the_reply_ends_and_a_cancel_hangs_up(bench, api):
    agent = Agent("a", model=bench.model(api))
    run = await bench.begin(output_of(agent), says("Hello", asyncio.Event()))
    assert (await anext(aiter(run.stream()))).value == "Hello"
    await run.cancel()
    await bench.provider.hung_up.wait()
    with pytest.raises(RunCancelled):
        await run.result()


@pytest.mark.slow
async def test_a_deadline_reaches_the_request_of_an_agent_that_is_a_tool(bench):
    clerk = Agent("clerk", model=bench.model())
    boss = Agent("boss", model=bench.model(), tools=[clerk.as_tool("ask", "Ask")])
    await bench.inside(output_of(clerk), says("The SDK is loaded now"))
    replies = calls(("ask", {"input": "x"})), Reply(fault="hung"), says("never")
    run = await bench.begin(output_of(boss), *replies, deadline=2)
    await bench.provider.hung_up.wait()
    with pytest.raises(DeadlineExceeded):
        await run.result()
    await until_status(run, "timed_out")
    assert len(bench.provider.requests) == 3


@pytest.mark.slow
async def test_a_hung_request_times_out(bench):
    agent = Agent("a", model=bench.model())
    await bench.inside(output_of(agent), says("The SDK is loaded now"))
    # On a busy machine, an attempt that is answered can time out too.
    steps = {"timeout": 0.5, "retry": Retry(attempts=10, first_delay=0.01)}
    bench.provider.answer = lambda _: says("ok")
    scene = output_of(agent, model_steps=steps)
    assert await bench.inside(scene, Reply(fault="hung")) == "ok"
    assert bench.provider.hung_up.is_set()

    impatient = agent.clone(model_settings=ModelSettings(timeout=0.3))
    error = await bench.inside(error_of(impatient), Reply(fault="hung"))
    assert type(error) is ModelTimeoutError


@pytest.mark.slow
async def test_a_tool_whose_outcome_is_unknown_is_not_told_to_the_model(bench):
    @function_tool
    async def pay() -> str:
        await asyncio.Event().wait()

    agent = Agent("a", model=bench.model(), tools=[pay])
    scene = error_of(agent, tools={"pay": {"timeout": 0.1, "retry": Retry(attempts=1)}})
    error = await bench.inside(scene, calls(("pay", {})), says("I will pay again"))
    assert isinstance(error, ActivityError) and error.type == "TimeoutError"
    assert len(bench.provider.requests) == 1


@pytest.mark.slow
async def test_a_model_of_the_applications_own_that_cannot_stream(bench):
    class Parrot(Model):
        asked = 0

        async def get_response(self, system_instructions, input, *args, **kwargs):
            self.asked += 1
            content = [{"type": "output_text", "text": input[0]["content"], "annotations": []}]
            message = ResponseOutputMessage(
                id="1", type="message", role="assistant", status="completed", content=content
            )
            return ModelResponse([message], Usage(), None)

        def stream_response(self, *args, **kwargs):
            raise NotImplementedError

    agent = Agent("a", model=Parrot())
    assert await bench.inside(output_of(agent)) == "hi"
    assert await bench.text() == ["hi"] and agent.model.asked == 1


@pytest.mark.slow
async def test_a_worker_without_a_key_blocks_the_run(bench, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    run = await bench.begin(output_of(Agent("a", model="gpt-4o")))
    assert "cannot make the model gpt-4o" in (await until_status(run, "blocked")).explanation


@pytest.mark.slow
async def test_each_attempt_is_traced_once_however_often_the_run_replays(bench, spans):
    @function_tool
    def look() -> str:
        return "seen"

    agent = Agent("a", model=bench.model(), tools=[look])
    await bench.inside(output_of(agent), calls(("look", {})), says("ok"))
    names = [getattr(span.span_data, "name", span.span_data.type) for span in spans]
    assert names == ["response", "a.model", "a.tool.look", "response", "a.model"]

    spans.clear()
    await bench.inside(output_of(agent, run_config=RunConfig(tracing_disabled=True)), says("ok"))
    assert not spans


@pytest.mark.slow
async def test_a_trace_in_workflow_code_blocks_the_run(bench):
    async def scene(run):
        with trace("orders"):
            await run(Agent("a", model="gpt-4o"), "hi")

    run = await bench.begin(scene)
    assert "`with trace(...)`" in (await until_status(run, "blocked")).explanation
