"""The example, end to end: HTTP, three agents, and a gRPC service."""

import asyncio
import importlib

import pytest

from retoma import Retry
from tests.features.deadlines.stage import with_enough_time
from tests.support.paths import ROOT
from tests.support.waiting import until


@pytest.fixture
def demo(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("agent_chain_demo")


@pytest.fixture
async def stack(demo, database_url):
    async with demo.running(database_url) as stack:
        yield stack


def ask(stack, question, budget):
    headers = {"Retoma-Budget-Ms": str(int(budget * 1000))}
    return stack.http.post("/ask", params={"question": question}, headers=headers)


async def test_the_downstream_service_gets_the_reduced_deadline(demo, stack):
    calls = stack.model.calls
    assert "look up hello" in (await ask(stack, "hello", 20)).json()["answer"]
    assert 0 < calls[0].budget < 20 * 1.04  # gRPC rounds up; each level alone would allow 30

    async def attempt(budget):
        calls.clear()
        return budget, await ask(stack, "hang", budget)

    budget, response = await with_enough_time(attempt, lambda: calls)
    assert response.status_code == 504
    await until(lambda: calls[0].ended_at)
    assert len(calls) == 1 and calls[0].budget < budget * 1.04
    levels = await demo.stopped_levels(stack.client)
    assert [run.workflow for run in levels] == ["agent_a", "agent_b", "agent_c"]
    assert {(run.status, run.reason) for run in levels} == {("timed_out", levels[0].reason)}


async def test_closing_the_http_connection_stops_the_leaf(demo, stack):
    request = asyncio.create_task(ask(stack, "hang", 60))
    (call,) = await until(lambda: stack.model.calls)
    request.cancel()
    await until(lambda: call.ended_at)
    levels = await demo.stopped_levels(stack.client)
    why = f"the caller of run {levels[0].id!r} hung up"
    assert [(run.status, run.reason) for run in levels] == [("cancelled", why)] * 3


async def test_agents_that_run_out_of_time_before_their_caller_does_give_504(demo, stack):
    agents = demo.agent_chain
    unreachable = agents.ask_model.options(retry=Retry(first_delay="1h", max_delay="1h"))
    await stack.model.__aexit__()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(agents, "ask_model", unreachable)
        response = await ask(stack, "hello", 60)
    assert (response.status_code, response.json()["detail"]) == (504, "the agents could not answer")
