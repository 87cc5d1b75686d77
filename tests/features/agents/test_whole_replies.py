"""No reply that was cut off is taken as whole, and each attempt makes one request."""

import pytest
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel

from retoma import Retry
from tests.features.agents.comparing import AT_ONCE, ONCE, durable, ignore_events
from tests.features.agents.provider import APIS, Reply, calls, says

pytestmark = pytest.mark.slow

WHOLE = says("Refund 42", "00 cents")
BROKEN = [
    *(says("Refund 42", fault=fault) for fault in ("cut", "torn", "reset", "failed")),
    *(Reply(fault=fault) for fault in ("cut", "empty", "dropped")),
]
WAYS = {
    "tokens": {},
    "handler": {"event_stream_handler": ignore_events},
    "no stream": {"stream": None},
}
every_api = pytest.mark.parametrize("api", APIS)


@every_api
@pytest.mark.parametrize("way", WAYS)
async def test_a_broken_or_empty_reply_is_asked_for_again(bench, provider, api, way):
    retry = Retry(attempts=len(BROKEN) + 1, first_delay=0)
    agent = durable(provider.model(api), model_steps={"retry": retry}, **WAYS[way])

    outcome = await bench.inside(agent, *BROKEN, WHOLE)

    assert outcome.get("output") == "Refund 4200 cents", outcome
    assert len(outcome["asked"]) == retry.attempts and len(outcome["replies"]) == 1
    assert await bench.text() == ("" if way == "no stream" else "Refund 4200 cents")


@every_api
async def test_the_calls_of_a_cut_reply_are_not_made(bench, provider, api):
    agent, paid = durable(provider.model(api), model_steps=AT_ONCE), []

    @agent.tool_plain
    async def refund(cents: int) -> None:
        paid.append(cents)

    script = calls(("refund", {"cents": 42}), fault="cut"), calls(("refund", {"cents": 4200}))
    outcome = await bench.inside(agent, *script, says("ok"))

    assert (outcome.get("output"), paid) == ("ok", [4200])


@every_api
async def test_a_reply_that_stays_cut_is_a_lost_connection(bench, provider, api):
    agent = durable(WrapperModel(provider.model(api)), model_steps=ONCE)

    outcome = await bench.inside(agent, says("Refund 42", fault="cut"))

    assert outcome["error"]["classes"][0] == "ModelConnectionError"
    assert await bench.text() == ""


@every_api
async def test_a_chain_falls_back_from_a_cut_reply_and_withdraws_its_text(bench, provider, api):
    agent = durable(FallbackModel(provider.model(api), provider.model(name="spare")))

    outcome = await bench.inside(agent, says("Refund 42", fault="cut"), WHOLE)

    assert outcome["output"] == await bench.text() == "Refund 4200 cents"
    assert outcome["asked"][1:] == ["spare"]


@every_api
async def test_a_provider_that_answers_500_gets_one_request_for_each_attempt(bench, provider, api):
    agent = durable(provider.model(api), model_steps=AT_ONCE)

    outcome = await bench.inside(agent, *[Reply(status=500)] * 20)

    assert outcome["error"]["fields"]["status_code"] == "500"
    assert len(outcome["asked"]) == 5
