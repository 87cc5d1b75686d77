"""What is typed outlasts a reload, an error and a new sign-in, and goes to nobody else."""

import re
from datetime import UTC, datetime
from html import unescape

import pytest
from playwright.async_api import expect

from retoma_server.api import tokens
from tests.support.waiting import until
from tests.surfaces.web import payouts, shop, trips
from tests.surfaces.web.browsing import (
    PHONE,
    button,
    fits_the_screen,
    in_both_browsers,
    link,
    lose_the_reply,
    sign_in,
)
from tests.surfaces.web.test_answers import asking, questions, typed
from tests.surfaces.web.test_pages import hidden_fields


@pytest.fixture
async def agency(served):
    await served.worker(trips, payouts)
    return served


async def replace_token(cluster, name):
    """Revoke an approver's token, and return a new one of the same name."""
    store = cluster.main.api.engine.store.tokens
    await tokens.revoke(store, name)
    return await tokens.create(store, name, "approver")


def carried(page):
    found = re.findall(r'type="hidden" name="([\w.]+)" value="([^"]*)"', page.text)
    return {name: unescape(value) for name, value in found}


async def test_a_revoked_token_is_told_so_and_comes_back_to_its_text(guarded_shop, http):
    await asking(guarded_shop.client, shop.refund, "A", id="A")
    await http.post("/sign-in", data={"token": guarded_shop.tokens["ana"]})
    form = hidden_fields(await http.get("/approvals")) | {"v.0": "true", "v.1": "Fine\nby me"}
    renewed = await replace_token(guarded_shop, "ana")

    async def is_signed_out():
        return "your token has been revoked" in (await http.get("/approvals")).text

    await until(is_signed_out)
    page = await http.post("/approvals", data=form)
    assert page.status_code == 401 and "has been revoked. This was not sent" in page.text
    signing = carried(await http.post("/sign-in", data=carried(page) | {"token": "mistyped"}))
    other = await http.post("/sign-in", data=signing | {"token": guarded_shop.tokens["ben"]})
    assert other.status_code == 303 and other.headers["Location"] == "/"
    page = await http.post("/sign-in", data=signing | {"token": renewed})
    assert renewed not in page.text
    page = await http.post("/approvals", data=carried(page))
    assert typed(page) == {"v.1": "Fine\nby me"} and "has not been sent" in page.text
    assert await questions(guarded_shop.client) == ["A"]


async def test_a_sign_in_leads_on_to_a_page_that_has_no_tab(guarded_shop, http):
    form = hidden_fields(await http.get("/start?workflow=echo"))
    for name, place in (("root", "/start?workflow=echo"), ("ana", "/")):
        page = await http.post("/sign-in", data=form | {"token": guarded_shop.tokens[name]})
        assert page.headers["Location"] == place


@in_both_browsers
async def test_a_whole_form_is_kept_through_another_answer_and_a_reload(agency, new_page):
    await asking(agency.client, trips.ask, "triage", id="A")
    run = await asking(agency.client, trips.ask, "plan", id="B")
    page = await new_page(viewport=PHONE, timezone_id="Asia/Tokyo")
    await page.goto("/approvals")
    await page.get_by_label("Risk").select_option("low")
    await page.get_by_label("Traveller").fill("Ana")
    await page.get_by_label("Advance").fill("1,250")
    await page.get_by_label("Leaves").fill("2027-03-01T09:30")
    guests = page.get_by_role("group", name="Guests")
    await guests.get_by_label("Item 1").fill("Ben")
    for name in ("Cy", "Di"):
        await button(page, "Add another to Guests").click()
        await page.keyboard.type(name)
    await button(guests, "Remove this from Guests").nth(1).click()
    await page.get_by_label("dinner").check()
    await page.get_by_label("Transfer").check()
    await page.get_by_label("Iban").fill("NO93")
    await button(page, "No").click()
    await expect(page.get_by_text("Your answer was sent")).to_be_visible()

    await page.reload()
    await expect(guests.get_by_label("Item 2")).to_have_value("Di")
    await button(page, "Approve").click()
    await expect(page.get_by_role("textbox", name="Advance")).to_be_focused()
    await page.get_by_label("1250", exact=True).check()
    assert await fits_the_screen(page)
    await button(page, "Approve").click()
    trip = trips.Trip.model_validate(await run.result())
    assert (trip.traveller, trip.advance, trip.guests) == ("Ana", 1250, ["Ben", "Di"])
    assert (trip.meals, trip.payment.iban) == ({"dinner"}, "NO93")
    assert trip.leaves == datetime(2027, 3, 1, 0, 30, tzinfo=UTC)
    await expect(page.get_by_text("Your answer was sent")).to_be_visible()
    assert await page.evaluate("sessionStorage.length") == 0


async def test_a_draft_comes_back_to_its_writer_and_to_nobody_else(guarded_shop, new_page):
    await asking(guarded_shop.client, shop.refund, "A", id="A")
    page = await new_page()
    comment = page.get_by_label("Comment")
    await sign_in(page, guarded_shop.tokens["ana"])
    await comment.fill("Between us")
    renewed = await replace_token(guarded_shop, "ana")
    await expect(page.locator("#offline")).to_be_visible()
    await button(page, "Approve").click()
    await expect(page.get_by_role("alert")).to_contain_text("revoked. This was not sent")
    await link(page, "Sign in again").click()
    await page.get_by_label("Token").fill(renewed)
    await button(page, "Sign in").click()
    await expect(comment).to_have_value("Between us")

    # The cookie lapses, and somebody else signs in.
    await page.context.clear_cookies()
    await sign_in(page, guarded_shop.tokens["ben"])
    await expect(comment).to_be_visible()
    await page.wait_for_load_state()  # the field is there, and empty, before any script has run
    await expect(comment).to_have_value("")
    assert await page.evaluate("sessionStorage.length") == 0

    await comment.fill("Mine")
    async with page.expect_popup() as opened:
        await page.evaluate("open('/approvals')")
    await button(await opened.value, "Sign out").click()
    await expect(page.get_by_label("Token")).to_be_visible()
    assert await page.evaluate("sessionStorage.length") == 0


async def test_a_sign_out_before_the_script_has_loaded_reaches_other_tabs(guarded_shop, new_page):
    await asking(guarded_shop.client, shop.refund, "A", id="A")
    page = await new_page()
    await sign_in(page, guarded_shop.tokens["ana"])
    await page.get_by_label("Comment").fill("Between us")
    await page.wait_for_load_state()
    async with page.expect_popup() as opened:
        await page.evaluate("open('/approvals')")
    other = await opened.value
    await other.wait_for_load_state()
    await other.route("**/*.js", lambda it: it.abort())
    await other.reload()
    await other.unroute_all()

    await button(other, "Sign out").click()

    for tab in (page, other):
        await expect(tab.get_by_label("Token")).to_be_visible()
        await tab.wait_for_load_state()
        assert await tab.evaluate("sessionStorage.length") == 0


async def test_a_form_that_is_reloaded_after_a_lost_reply_counts_once(agency, new_page):
    page = await new_page()
    await page.goto("/start?workflow=book")
    for label, text in {"Street": "High Street 1", "City": "Oslo", "Price": "12,50"}.items():
        await page.get_by_label(label).fill(text)
    await page.route("**/start?*", lose_the_reply, times=1)
    await page.keyboard.press("Enter")
    await expect(page.get_by_text("not known whether this arrived")).to_be_visible()
    await page.reload()
    await expect(page.get_by_text("You sent this before")).to_be_visible()
    await button(page, "Start the run").click()
    await expect(page.get_by_text("You already started this run")).to_be_visible()
    assert len([it async for it in agency.client.runs()]) == 1


async def test_an_update_that_fails_later_leads_back_to_its_text(agency, new_page):
    run, page = await agency.client.start(trips.account, id="A"), await new_page()
    await page.goto("/runs/A/update")
    form = page.get_by_role("form", name="hold")
    await form.get_by_role("textbox").fill("For the rent")
    await button(form, "Send").click()
    await expect(page.get_by_text("Its handler is at work")).to_be_visible()
    await run.update("deposit", "1")
    await expect(page.locator("#reply")).to_contain_text("too little")
    await run.update("deposit", "10")
    await link(page, "Back to the form").click()
    await expect(form.get_by_role("textbox")).to_have_value("For the rent")
    await button(form, "Send").click()
    await expect(page.locator("#reply .value")).to_have_text("For the rent")


async def test_a_card_counts_down_and_closes_itself(agency, new_page):
    await asking(agency.client, trips.ask, "triage", "Soon?", 600, id="A")
    page = await new_page()
    await page.clock.install()
    await page.goto("/approvals")
    await page.route("**/approvals", lambda it: it.abort())  # so that no refresh can tell it
    await page.clock.fast_forward("07:30")
    await expect(page.locator(".approval .badge")).to_have_text(re.compile(r"^2m( \d+s)? left"))
    await expect(button(page, "Yes")).to_be_enabled()
    await page.clock.fast_forward("02:30")
    await expect(page.locator(".approval .badge")).to_have_text("Expired")
    await expect(button(page, "Yes")).to_be_disabled()
