"""Cost and budgets on the command line, over HTTP, in the console and in metrics."""

import asyncio
import csv
import io
import json

import pytest
from playwright.async_api import expect

from retoma import Budget, Usage, activity, record_usage, workflow
from tests.features.budgets import stage
from tests.features.budgets.stage import pay, spender, the_request, usd
from tests.surfaces.cli.conftest import retoma  # noqa: F401
from tests.surfaces.web.browsing import PHONE, button, fits_the_screen, link, new_page  # noqa: F401
from tests.surfaces.web.conftest import http  # noqa: F401

FORMULA = '=HYPERLINK(1), "<b>"'


@activity
async def think() -> None:
    record_usage(Usage(2000, 100, cache_read_tokens=1000), model="gpt-4o")


@workflow
async def research() -> int:
    await think()
    await pay("own", "0.5")
    children = (spender.options(id=name)(name, "0.25", 2) for name in ("left", "right"))
    return sum(await asyncio.gather(*children))


@pytest.fixture
async def working(served):
    await served.worker(stage, research, think)
    return served


async def test_the_command_line_shows_and_totals_cost(working, retoma):  # noqa: F811
    flags = "--id", "r", "--budget-usd", "$2", "--label", f"customer={FORMULA}", "--wait"
    assert (await retoma("start", "research", *flags)).out == "4\n"
    shown = " ".join((await retoma("show", "r")).out.split())
    assert "Cost $1.50475 Budget $1.50475 of $2.00 spent" in shown
    assert (
        "Cost by step #2 activity pay $0.50 (10 tokens in, 5 out) "
        "#1 activity think $0.00475 (2,000 tokens in with 1,000 cached, 100 out)"
    ) in shown
    assert "Cost by child left $0.50 (20 tokens in, 10 out) right $0.50" in shown
    assert "Cost by model model-a $1.50 (50 tokens in, 25 out) gpt-4o $0.00475" in shown
    assert "(of run r)" in (await retoma("show", "left")).out
    document = json.loads((await retoma("show", "r", "--json")).out)
    assert [(it["id"], it["usd"]) for it in document["usage"]["by_child"]] == [
        ("left", "0.50"),
        ("right", "0.50"),
    ]
    assert [line.split() for line in (await retoma("usage")).out.splitlines()] == [
        ["WORKFLOW", "INPUT", "CACHED", "OUTPUT", "COST"],
        ["spender", "40", "0", "20", "$1.00"],
        ["research", "2,010", "1,000", "105", "$0.50475"],
        ["Total", "2,050", "1,000", "125", "$1.50475"],
    ]
    text = (await retoma("usage", "--by", "label:customer, model", "--since", "1h", "--csv")).out
    assert [
        (it["label:customer"], it["model"], it["usd"]) for it in csv.DictReader(io.StringIO(text))
    ] == [("'" + FORMULA, "model-a", "1.50"), ("'" + FORMULA, "gpt-4o", "0.00475")]
    assert "give its id" in (await retoma("usage", "--by", "step")).err
    assert "--budget-usd" in (await retoma("start", "research", "--when-spent", "ask")).err


async def test_the_command_line_grants_and_retries(working, retoma):  # noqa: F811
    await retoma("start", "research", "--id", "r", "--budget-usd", "1", "--when-spent", "ask")
    request = await the_request(working.client)
    assert (await retoma("resume", request.token, "5")).status == 0
    assert await working.client.run("r").result() == 4
    assert "budget granted $5.00" in (await retoma("show", "r")).out
    run = await working.client.start(research, id="poor", budget=Budget(usd="0.1"))
    await asyncio.gather(run.result(), return_exceptions=True)
    await retoma("retry", "poor", "--budget-usd", "0.6")
    await asyncio.gather(run.result(), return_exceptions=True)
    assert (await run.describe()).usage.usd == usd("0.50475")


async def test_http_takes_a_budget_and_gives_dollars_as_text(working, http):  # noqa: F811
    start = {"workflow": "research", "id": "r", "budget": {"usd": 1.1, "when_spent": "raise"}}
    assert (await http.post("/api/v1/execute", json=start)).json()["result"] == 2
    described = (await http.get("/api/v1/runs/r")).json()
    assert (described["usage"]["usd"], described["budgets"][0]["budget"]["usd"]) == (
        "1.00475",
        "1.10",
    )
    report = (await http.get("/api/v1/usage?group_by=model")).json()
    assert [(*it["group"], it["usage"]["usd"]) for it in report["rows"]] == [
        ("model-a", "1.00"),
        ("gpt-4o", "0.00475"),
    ]
    for budget in (2, {}, {"dollars": 2}, {"usd": -1}, {"usd": "1,5"}, {"usd": 1, "block": 3}):
        refused = await http.post("/api/v1/runs", json={"workflow": "research", "budget": budget})
        assert refused.status_code == 400, budget
    metrics = (await http.get("/metrics")).text
    assert 'retoma_cost_usd_total{by="count"} 1.00475' in metrics
    assert 'retoma_tokens_total{kind="cache_read"} 1000.0' in metrics
    assert 'retoma_budget_events_total{event="refused"} 2.0' in metrics


async def test_an_approver_grants_more_in_the_console(working, new_page):  # noqa: F811
    run = await working.client.start(research, id="r", budget=Budget(usd=1, when_spent="ask"))
    await the_request(working.client)
    page = await new_page(viewport=PHONE)
    await page.goto("/approvals")
    await expect(page.locator(".details")).to_contain_text("$0.50 on research, pay, model-a")
    await page.get_by_label("Dollars to grant").fill("0")
    await button(page, "Approve").click()
    await expect(page.get_by_role("alert")).to_contain_text("grants nothing")
    await page.get_by_label("Dollars to grant").fill("0.75")
    await button(page, "Approve").click()
    await expect(page.get_by_text("Your answer was sent")).to_be_visible()
    assert await run.result() == 4
    await page.goto("/runs/r")
    await expect(page.locator("#cost")).to_contain_text("$1.50475 of $1.75 spent")
    await expect(page.locator("#step-3 .price")).to_have_text("$0.50")
    await expect(link(page.locator("#cost"), "left")).to_be_visible()
    assert await fits_the_screen(page)
