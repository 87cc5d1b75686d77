"""An agent gives the same result, or raises the same error, in a workflow as outside."""

import pytest
from pydantic_ai.capabilities import ModelFallback, RetryOnModelErrors
from pydantic_ai.exceptions import (
    ModelAPIError,
    ModelConnectionError,
    ModelRateLimitError,
    ModelTimeoutError,
)
from pydantic_ai.messages import ModelResponse, TextPart
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.wrapper import WrapperModel

from retoma import Retry, activity_info
from tests.features.agents.comparing import AT_ONCE, ONCE, durable, ignore_events
from tests.features.agents.provider import APIS, Reply, calls, says

pytestmark = pytest.mark.slow

every_api = pytest.mark.parametrize("api", APIS)
DROPPED, HUNG, OK = Reply(fault="dropped"), Reply(fault="hung"), says("ok")


def with_fallback_model(first, *others, fallback_on=(ModelAPIError,), **settings):
    return durable(FallbackModel(first, *others, fallback_on=fallback_on), **settings)


def with_model_fallback(first, *others, fallback_on=(ModelAPIError,), **settings):
    models = {each.model_name: each for each in others}
    fallback = ModelFallback(*others, fallback_on=fallback_on)
    return durable(first, fallback, models=models, **settings)


both_fallbacks = pytest.mark.parametrize("chained", [with_fallback_model, with_model_fallback])


def replying(text):
    return FunctionModel(lambda messages, info: ModelResponse([TextPart(text)]))


@every_api
async def test_whole_replies(bench, provider, api):
    agent = durable(provider.model(api), model_steps=ONCE)
    agent.tool_plain(name="look")(lambda: "seen")

    outcome = await bench.same(agent, calls(("look", {})), says("All", " done"))
    assert outcome["output"] == await bench.text() == "All done"
    await bench.same(agent, says("Refund 42", at_limit=True))
    await bench.same(agent, Reply(at_limit=True))
    await bench.same(agent, Reply(), OK)


@every_api
async def test_errors_keep_their_class_and_fields(bench, provider, api):
    agent = durable(provider.model(api), model_steps=ONCE)

    for reply in (*(Reply(status=status) for status in (400, 401, 429, 503)), DROPPED):
        assert "ModelAPIError" in (await bench.same(agent, reply))["error"]["classes"]


@both_fallbacks
async def test_a_fallback_on_a_lost_connection(bench, provider, chained):
    models = provider.model("anthropic"), provider.model("gemini"), provider.model()
    agent = chained(*models, fallback_on=(ModelConnectionError,), model_steps=ONCE)

    assert (await bench.same(agent, DROPPED, DROPPED, OK))["output"] == "ok"
    assert len((await bench.same(agent, DROPPED, Reply(status=401)))["asked"]) == 2


@both_fallbacks
@pytest.mark.parametrize("handler", [None, ignore_events])
async def test_two_401s_are_two_requests_and_a_group(bench, provider, chained, handler):
    models = provider.model(), provider.model("anthropic")
    agent = chained(*models, model_steps=AT_ONCE, event_stream_handler=handler)

    outcome = await bench.same(agent, *[Reply(status=401)] * 12)

    assert outcome["error"]["classes"][0] == "FallbackExceptionGroup"
    assert len(outcome["asked"]) == len(outcome["error"]["members"]) == 2


@both_fallbacks
async def test_a_fallback_on_the_fields_of_an_error(bench, provider, chained):
    def is_limit(error):
        return isinstance(error, ModelRateLimitError) and error.provider_error_code == "e429"

    models = provider.model(), provider.model(name="spare")
    agent = chained(*models, fallback_on=is_limit, model_steps=ONCE)

    assert (await bench.same(agent, Reply(status=429), OK))["output"] == "ok"


@both_fallbacks
async def test_a_fallback_on_a_reply(bench, provider, chained):
    def is_rude(reply: ModelResponse) -> bool:
        return reply.text == "No."

    agent = chained(provider.model(), provider.model(name="spare"), fallback_on=is_rude)

    assert (await bench.same(agent, says("No."), OK))["output"] == "ok"
    assert "error" in await bench.same(agent, says("No."), says("No."))


@both_fallbacks
@pytest.mark.parametrize("setting", ["timeout", "request_timeout"])
async def test_a_hung_model_under_its_own_timeout_falls_back(bench, provider, chained, setting):
    hung = provider.model(settings={setting: 0.2})
    agent = chained(hung, provider.model(name="spare"), model_steps=ONCE)

    for inside in (False, True):
        outcome = await (bench.inside if inside else bench.outside)(agent, HUNG, OK)
        assert (outcome.get("output"), outcome.get("failed")) == ("ok", [["gpt-4o"]])


@both_fallbacks
async def test_a_hung_model_under_the_timeout_of_its_step_falls_back(bench, provider, chained):
    agent = chained(
        provider.model(),
        replying("ok"),
        fallback_on=(ModelTimeoutError,),
        model_steps={"timeout": 1, **ONCE},
    )

    assert (await bench.inside(agent, HUNG)).get("output") == "ok"


async def test_each_model_of_a_chain_is_asked_in_an_attempt_of_its_own(bench, provider):
    attempts = []

    class Watched(WrapperModel):
        def request_stream(self, *args):
            attempts.append((activity_info().idempotency_key, activity_info().attempt))
            return super().request_stream(*args)

    first, second, third = (Watched(provider.model(name=name)) for name in "abc")
    chain = FallbackModel(first, WrapperModel(FallbackModel(second, third)), fallback_on=Exception)
    agent = durable(chain, model_steps={"retry": Retry(attempts=2, first_delay=0)})

    outcome = await bench.inside(agent, *[Reply(status=500)] * 30)

    assert outcome["asked"] == list("abcabc") and len(set(attempts)) == 6
    assert outcome["error"]["classes"][0] == "FallbackExceptionGroup"


async def test_a_fallback_need_not_be_listed(bench, provider):
    agent = durable(provider.model(), ModelFallback(provider.model("gemini")))

    assert (await bench.same(agent, Reply(status=401), OK))["output"] == "ok"


async def test_an_agent_that_retries_by_itself_is_not_retried_twice(bench, provider):
    agent = durable(provider.model(), RetryOnModelErrors(max_attempts=2))

    assert len((await bench.same(agent, *[Reply(status=503)] * 12))["asked"]) == 2


@pytest.mark.parametrize("handler", [None, ignore_events])
async def test_a_model_that_cannot_stream(bench, handler):
    agent = durable(replying("ok"), model_steps=ONCE, event_stream_handler=handler)

    assert (await bench.inside(agent)).get("output") == await bench.text() == "ok"


async def test_a_wrapper_of_request_is_not_bypassed(bench, provider):
    class Redacting(WrapperModel):
        async def request(self, *args):
            reply = await super().request(*args)
            reply.parts = [TextPart(reply.text.replace("secret", "***"))]
            return reply

    outcome = await bench.same(durable(Redacting(provider.model())), says("a secret"))

    assert outcome["output"] == await bench.text() == "a ***"


async def test_a_model_raises_an_error_of_the_applications_own(bench):
    class OverBudget(ModelAPIError):
        def __init__(self, cents):
            super().__init__("mine", f"{cents} cents over")
            self.cents = cents

    for error in (OverBudget(7), KeyError("lost")):

        def fail(messages, info, error=error):
            raise error

        outcome = await bench.same(durable(FunctionModel(fail), model_steps=ONCE))
        assert outcome["error"]["classes"][0] == type(error).__name__
