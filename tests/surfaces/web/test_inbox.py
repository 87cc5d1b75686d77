"""A reviewer finds an approval, shares its link, and sees afterwards who decided it."""

import asyncio
import csv
import io
import re
from html import unescape
from types import ModuleType

import httpx
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from playwright.async_api import expect

from retoma import Unavailable
from retoma_server.web.console import decisions
from tests.features.inbox import app
from tests.features.inbox.app import answer, ask, by_hook, by_signal, listed
from tests.support.paths import ROOT
from tests.support.waiting import until
from tests.surfaces.web.browsing import button, link, sign_in
from tests.surfaces.web.reading import text_in
from tests.surfaces.web.test_answers import APPROVE, says
from tests.surfaces.web.test_pages import hidden_fields


@pytest.fixture
async def office(served):
    await served.worker(app)
    return served


def headings(page):
    return [unescape(it) for it in re.findall(r'<h2 dir="auto">(.*?)</h2>', page.text)]


async def test_the_address_holds_the_search_and_the_title_counts_all(office, http):
    await ask(office.client, by_hook, "A-1042", {"customer_name": "<b>Müller</b>"}, 7200)
    await ask(office.client, by_signal, "A-1043", None, 60, labels={"region": "emea"})
    found = await http.get("/approvals?search=muller")
    assert headings(found) == ["Refund A-1042?"]
    assert "Customer name <b>Müller</b>" in text_in(found, "approvals")
    assert "<title>(2) Approvals" in found.text
    for query in ("workflow=by_signal", "label=region%3Demea&label="):
        assert headings(await http.get(f"/approvals?{query}")) == ["Refund A-1043?"]
    for order in ("newest", "expiry"):
        page = await http.get(f"/approvals?order={order}")
        assert headings(page) == ["Refund A-1043?", "Refund A-1042?"]
    assert 'href="/decisions?search=B-7"' in (await http.get("/approvals?search=B-7")).text
    form = {**hidden_fields(found), "v.0": "true"}
    sent = await http.post("/approvals?search=muller", data=form)
    assert sent.headers["location"] == "/approvals?search=muller"


@pytest.mark.parametrize(
    "address",
    [
        "/approvals?label=emea&search=kept",
        "/approvals?order=biggest&search=kept",
        "/decisions?from=yesterday&search=kept",
        "/decisions?outcome=lost&search=kept",
    ],
)
async def test_a_bad_filter_is_explained_and_the_search_is_kept(office, http, address):
    page = await http.get(address)
    assert page.status_code == 400
    assert 'role="alert"' in page.text
    assert 'value="kept"' in page.text


async def test_a_link_shows_the_card_and_later_the_decision(office, http):
    await ask(office.client, by_hook, "A-1", {"cents": 4200})
    [asked] = await listed(office.client.approvals())
    address = f"/approvals/{asked.id}"
    assert f'href="{address}"' in (await http.get("/approvals")).text
    form = {**hidden_fields(await http.get(address)), "v.0": "false", "v.1": "Too late"}
    after = await http.post(address, data=form, follow_redirects=True)
    assert after.url.path == address
    assert re.search("Answered.*Too late.*4,?200", text_in(after, "decisions"))
    assert (await http.get(f"/approvals/{'0' * 24}")).status_code == 404
    assert "copy the whole link" in (await http.get(address[:-3])).text


async def test_the_export_follows_the_filters_and_keeps_text_as_text(office, http):
    for order in ("=1+1", "Zoë-2", "B-3"):
        await ask(office.client, by_hook, order, labels={"keep": str(order != "B-3")})
        await answer(office.client, by_hook, order, comment='a "b",\nc')
    page = await http.get("/decisions?label=keep%3DTrue")
    assert headings(page) == ["Refund Zoë-2?", "Refund =1+1?"]
    file = await http.get(unescape(re.search(r'href="([^"]*)">Export', page.text)[1]))
    assert file.content.startswith(b"\xef\xbb\xbf")
    rows = list(csv.DictReader(io.StringIO(file.content.decode("utf-8-sig"))))
    assert [it["run_id"] for it in rows] == ["Zoë-2", "'=1+1"]
    assert rows[0]["answer"] == r'{"approved":true,"comment":"a \"b\",\nc"}'
    today = rows[0]["decided_at"][:10]
    assert "Refund Zoë-2?" in headings(await http.get(f"/decisions?from={today}&to={today}"))


async def test_an_export_that_breaks_off_is_no_file(office, http, monkeypatch):
    for order in ("A-1", "A-2"):
        await ask(office.client, by_hook, order)
        await answer(office.client, by_hook, order)
    monkeypatch.setattr(decisions, "_EXPORTED_AT_ONCE", 1)
    assert len((await http.get("/decisions.csv")).text.splitlines()) == 3
    call = office.main.api.call

    def fail_on_page_two(method, caller, request):
        if request.page_token:
            raise Unavailable("the database is lost")
        return call(method, caller, request)

    monkeypatch.setattr(office.main.api, "call", fail_on_page_two)
    with pytest.raises(httpx.TransportError):
        await http.get("/decisions.csv")


async def test_a_reviewer_searches_answers_and_finds_their_name(guarded_shop, new_page):
    client = guarded_shop.client
    await guarded_shop.worker(app)
    await ask(client, by_hook, "A-1041")
    page = await new_page()
    await sign_in(page, guarded_shop.tokens["ana"])
    await expect(page).to_have_title("(1) Approvals · Retoma")
    await ask(client, by_hook, "A-1042", {"amount": "12.50"})
    await expect(page).to_have_title("(2) Approvals · Retoma")
    await page.keyboard.press("/")
    await page.keyboard.type("a-1042\n")
    await expect(page.locator(".approval")).to_have_count(1)
    await button(page, "Approve").click()
    await expect(page).to_have_title("(1) Approvals · Retoma")
    await link(page, "Decisions").click()
    await expect(page.locator(".decision")).to_contain_text("Answered by ana")


async def test_the_documented_recipe_sends_a_link_that_shows_the_card(served, http, monkeypatch):
    messages = asyncio.Queue()

    async def chat(request):
        await messages.put((await request.json())["text"])
        return web.Response()

    recipe = ModuleType("recipe")
    block = re.search("```python\n(.*?)```", (ROOT / "docs/inbox.md").read_text(), re.DOTALL)[1]
    exec(block, vars(recipe))
    async with RawTestServer(chat) as server:
        monkeypatch.setenv("CHAT_WEBHOOK_URL", str(server.make_url("/")))
        monkeypatch.setenv("CONSOLE_URL", served.main.http_url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        await served.worker(recipe.refund, recipe.announce)
        await served.client.start(recipe.refund, "A-1", "12.50", id="order #1/ü")
        address = (await messages.get()).rpartition(" ")[2]
    assert headings(await http.get(address)) == ["Refund A-1?"]


@pytest.mark.parametrize("is_attended", [True, False], ids=["worker", "no worker"])
async def test_an_answer_after_a_receive_timed_out_is_told_so(served, http, is_attended):
    worker = await served.worker(app)
    await ask(served.client, by_signal, "A-1", None, 2)
    form = hidden_fields(await http.get("/approvals")) | APPROVE
    if not is_attended:
        await served.stop(worker)

    async def is_over():
        return not await listed(served.client.approvals())

    await until(is_over)
    assert re.search("was not used: .* has timed out", await says(http, form))


@pytest.mark.parametrize("is_attended", [True, False], ids=["worker", "no worker"])
async def test_the_second_reviewer_of_a_receive_is_told_who_was_first(
    guarded_shop, http, is_attended
):
    worker = await guarded_shop.worker(app)
    run = await ask(guarded_shop.client, by_signal, "A-1")
    await http.post("/sign-in", data={"token": guarded_shop.tokens["ben"]})
    form = hidden_fields(await http.get("/approvals")) | APPROVE
    ana = await guarded_shop.connect(guarded_shop.main, token=guarded_shop.tokens["ana"])
    if not is_attended:
        await guarded_shop.stop(worker)
    await ana.run("A-1").signal("verdict", {"approved": False})
    if is_attended:
        assert await run.result() is False
    assert re.search("was not used: .* already answered by ana", await says(http, form))
