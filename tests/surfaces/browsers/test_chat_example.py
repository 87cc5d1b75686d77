"""The example chat, in Chromium and over plain HTTP."""

import asyncio
from uuid import uuid4

import httpx
import pytest
from playwright.async_api import expect

from examples import chat
from tests.support.asgi import serving
from tests.support.waiting import until, until_status
from tests.surfaces.web.browsing import PHONE, button, fits_the_screen, new_page  # noqa: F401


class Model:
    """Says "one two", and "three" once it is let. It may drop its connection there first."""

    def __init__(self):
        self.prompts = []
        self.drops = False
        self.go_on = asyncio.Event()
        self.closed = asyncio.Event()

    async def __call__(self, turns):
        self.prompts.append([turn.message.text for turn in turns])
        try:
            yield "<i>one</i>\n\n"
            yield "two"
            await self.go_on.wait()
            if self.drops:
                self.drops = False
                raise ConnectionError("the model hung up")
            yield " three"
        finally:
            self.closed.set()


BEGUN, WHOLE = "<i>one</i> two", "<i>one</i> two three"


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr(chat, "model", model := Model())
    return model


@pytest.fixture
async def url(served, monkeypatch):
    monkeypatch.setenv("RETOMA_ADDRESS", served.main.address)
    await served.worker(chat)
    async with serving(chat.app) as url:
        yield url


@pytest.fixture
async def page(url, new_page):  # noqa: F811
    page = await new_page(viewport=PHONE)
    await page.goto(url)
    return page


async def send(page, text):
    await expect(button(page, "Send")).to_be_enabled()
    await page.get_by_label("Message").fill(text)
    await button(page, "Send").click()


async def shows(page, *replies):
    """Wait until the replies have these texts and states."""
    await expect(page.locator("article small")).to_have_text([state for _, state in replies])
    await expect(page.locator("article div")).to_have_text([text for text, _ in replies])


async def test_stop_and_refresh_across_a_new_history(served, model, page, monkeypatch):
    monkeypatch.setattr(chat, "STEPS_PER_HISTORY", 1)
    await send(page, "<b>why?</b>")
    await shows(page, (BEGUN, "answering"))
    await button(page, "Stop").click()
    await shows(page, (BEGUN, "stopped"))
    await model.closed.wait()

    await send(page, "how?")
    await shows(page, (BEGUN, "stopped"), (BEGUN, "answering"))
    await page.reload()
    await shows(page, (BEGUN, "stopped"), (BEGUN, "answering"))
    await expect(page.locator(".message")).to_have_text(["<b>why?</b>", "how?"])
    model.go_on.set()
    await shows(page, (BEGUN, "stopped"), (WHOLE, "done"))

    assert model.prompts == [["<b>why?</b>"], ["<b>why?</b>", "how?"]]
    # The arguments are those of the present history, and the first had none.
    described = await served.client.run("chat-" + page.url.partition("#")[2]).describe()
    assert described.args[0][0]["message"]["text"] == "<b>why?</b>"


async def test_an_approval_in_mid_reply_outlasts_a_refresh(model, page):
    model.drops = True
    await send(page, "A refund, please")
    await shows(page, (BEGUN, "answering"))
    model.go_on.set()
    await expect(button(page, "Approve")).to_be_visible()
    await expect(page.locator("article p:not(.tool)")).to_have_text([WHOLE])
    await page.reload()
    await button(page, "Approve").click()
    await expect(page.locator(".tool")).to_contain_text("Refunded 4200 cents")
    await expect(page.locator("article")).to_contain_text("The money is on its way.")

    await send(page, "Another refund")
    await button(page, "Deny").click()
    await expect(page.locator("article small")).to_have_text(["done", "done"])
    await expect(page.locator(".tool").last).to_contain_text("Denied")
    await send(page, "A refund below the fold")
    await expect(button(page, "Approve")).to_be_in_viewport()
    assert len(model.prompts) == 4 and await fits_the_screen(page)


@pytest.fixture
async def http(url):
    async with httpx.AsyncClient(base_url=url, timeout=None, trust_env=False) as http:
        yield http


async def ask(http, path, text="why?"):
    key = str(uuid4())
    (await http.post(path, json={"id": key, "text": text})).raise_for_status()
    return key


async def test_a_refresh_gets_every_message_and_asks_the_model_once_for_each(http, model):
    path = f"/chats/{uuid4()}"
    assert (await http.get(path)).status_code == 404
    first, queued = await ask(http, path), await ask(http, path)
    await until(lambda: model.prompts)
    async with http.stream("GET", f"{path}/replies/{first}") as before:
        await anext(line async for line in before.aiter_lines() if "<i>" in line)

    assert [message["id"] for message in (await http.get(path)).json()] == [first, queued]
    model.go_on.set()
    for key in (first, queued):
        body = (await http.get(f"{path}/replies/{key}")).text
        assert all(word in body for word in ("one", "two", "three", '"finish"'))
    assert len(model.prompts) == 2
    assert (await http.post(f"{path}/replies/{uuid4()}/stop")).status_code == 404
    assert (await http.post(f"{path}/approvals/other", json={"approved": True})).status_code == 409


async def test_a_refund_that_stop_comes_too_late_for_is_shown(served, http, model, monkeypatch):
    begun, stopped = asyncio.Event(), asyncio.Event()

    async def pay_back(*_):
        begun.set()
        await stopped.wait()
        return "the receipt"

    monkeypatch.setattr(chat, "pay_back", pay_back)
    model.go_on.set()
    key = await ask(http, path := f"/chats/{uuid4()}", "refund")
    token = (await until(lambda: anext(served.client.approvals(), None))).token
    await http.post(f"{path}/approvals/{token}", json={"approved": True})
    await begun.wait()
    (await http.post(f"{path}/replies/{key}/stop")).raise_for_status()
    stopped.set()

    body = (await http.get(f"{path}/replies/{key}")).text
    assert "the receipt" in body and "tool-output-error" not in body


async def test_closing_the_tab_ends_the_models_call(served, http, model, monkeypatch):
    monkeypatch.setattr(chat, "ABANDON_AFTER", "2s")

    async def read_and_leave():
        """Return the chat's id, or None if a slow machine let it be abandoned before its reader."""
        model.closed.clear()
        key = await ask(http, path := f"/chats/{(chat_id := uuid4())}")
        async with http.stream("GET", f"{path}/replies/{key}") as shown:
            return await anext((chat_id async for it in shown.aiter_lines() if "<i>" in it), None)

    path = f"/chats/{(chat_id := await until(read_and_leave, timeout=90))}"
    await model.closed.wait()
    description = await until_status(served.client.run(f"chat-{chat_id}"), "cancelled")
    assert "hung up" in description.explanation
    assert len((await http.get(path)).json()) == 1
    late = await http.post(path, json={"id": str(uuid4()), "text": "hello?"})
    assert (late.status_code, late.json()) == (409, {"detail": "This chat is closed."})
