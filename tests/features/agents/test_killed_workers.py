"""Agents in worker processes that are killed."""

import asyncio
import random
from decimal import Decimal

import pytest

from retoma import Budget
from tests.features.agents.billing import Tokens
from tests.features.agents.provider import Reply, calls, says
from tests.support.waiting import until

pytestmark = pytest.mark.slow

APP = "tests/features/agents/team_app.py"


async def test_a_sub_agent_repeats_no_finished_model_or_mcp_call(processes, provider, tmp_path):
    ledger = tmp_path / "ledger"
    provider.replies = [
        calls(("delegate", {})),
        calls(("pay", {"cents": 4200})),
        Reply(fault="hung"),
        says("Paid."),
        says("Settled."),
    ]
    await processes.server("--lease", "3")
    worker = await processes.worker(APP, env=provider.env | {"LEDGER": str(ledger)})
    run = await processes.client().start("settle")
    await until(lambda: len(provider.requests) == 3, timeout=60)

    await worker.restart()

    assert await run.result() == ["Settled.", 4]
    assert len(provider.requests) == 5 and provider.requests[3] == provider.requests[2]
    assert ledger.read_text() == "paid 4200\n"
    assert (await run.describe()).usage.usd >= provider.billed.usd


@pytest.mark.timeout(300)
async def test_twenty_agents_stop_within_one_budget_while_workers_are_killed(processes, provider):
    print("seed", seed := random.randrange(10**6))
    chance, limit = random.Random(seed), Decimal(2)
    serving = asyncio.Event()
    serving.set()

    def answer(body):
        """Never let an agent finish, and now and then refuse or break off."""
        if (luck := chance.random()) < 0.1:
            return Reply(status=chance.choice([429, 500]))
        used = Tokens(len(str(body)) // 4, chance.randint(800, body["max_completion_tokens"]))
        fault = "cut" if luck < 0.15 else None
        return Reply(["Reading", serving], [("search", {})], usage=used, fault=fault)

    provider.answer = answer
    await processes.server("--lease", "3")
    workers = [await processes.worker(APP, env=provider.env) for _ in range(2)]
    run = await processes.client().start("survey", 20, budget=Budget(usd=limit))

    for share, worker in zip(("0.2", "0.45", "0.7"), workers * 2, strict=False):
        await until(lambda share=share: provider.billed.usd > limit * Decimal(share), timeout=90)
        # Replies stop half way, so that the worker dies with requests that are billed and open.
        serving.clear()
        billed = len(provider.billed)
        await until(lambda billed=billed: len(provider.billed) > billed, timeout=90)
        await worker.restart()
        if not provider.hung_up.is_set():  # the other worker has all the open requests
            await workers[workers.index(worker) - 1].restart()
        serving.set()

    assert await run.result() == [True] * 20
    recorded = (await run.describe()).usage.usd
    print(f"billed {provider.billed.usd} in {len(provider.billed)} requests, recorded {recorded}")
    assert limit * Decimal("0.85") < provider.billed.usd <= recorded <= limit
    assert provider.hung_up.is_set()
