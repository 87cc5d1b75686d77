"""The console in Chromium."""

import pytest
from playwright.async_api import expect

from retoma import RunFailed
from tests.support.waiting import until_explained
from tests.surfaces.web import shop
from tests.surfaces.web.browsing import (
    PHONE,
    button,
    fits_the_screen,
    in_both_browsers,
    link,
    sign_in,
)

BIG = 2**63 + 1
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"


@in_both_browsers
async def test_a_reviewer_approves_a_refund_and_its_timeline_says_so(guarded_shop, new_page):
    tokens = guarded_shop.tokens
    run = await guarded_shop.client.start(shop.refund, "A-1042", id="A-1042", deadline="3d")
    await until_explained(run, "hook")
    ana, ben, vera = await new_page(viewport=PHONE), await new_page(), await new_page()

    await sign_in(vera, tokens["vera"], "/runs/A-1042")
    await expect(vera.locator(".explanation")).to_contain_text("an answer to hook 'refund:A-1042'")
    await expect(vera.locator("text.deadline")).to_contain_text("deadline in")
    await expect(vera.locator("main button")).to_have_count(0)
    await vera.locator("#step-1 summary").press("Enter")
    await sign_in(ben, "not a token")
    await expect(ben.get_by_role("alert")).to_contain_text("unknown")
    await ben.get_by_label("Token").fill(tokens["ben"])
    await button(ben, "Sign in").click()
    await ben.get_by_label("Comment").fill("Let me think")

    await sign_in(ana, tokens["ana"])
    await expect(ana.get_by_role("heading", name="Refund 42.00 EUR for A-1042?")).to_be_visible()
    tabs = ana.get_by_role("navigation").get_by_role("link")
    await expect(tabs).to_have_text(["Approvals", "Decisions"])
    assert await fits_the_screen(ana)
    await button(ana, "Approve").click()
    await expect(ana.get_by_text("Your answer was sent")).to_be_visible()
    assert await run.result() == "refunded 4200"
    for path in ("/runs", "/runs/A-1042", "/workers", "/api/v1/runs"):
        assert (await ana.goto(path)).status == 403

    # Neither of these pages was reloaded.
    await expect(ben.locator(".approval.gone").get_by_label("Comment")).to_have_value(
        "Let me think"
    )
    await button(ben, "Reject").click()
    await expect(ben.get_by_text("already answered by ana")).to_be_visible()
    await expect(vera.locator("h1 .badge")).to_have_text("Completed")
    await expect(vera.locator("summary .title")).to_have_text(
        [
            "started refund",
            "activity propose_refund attempt 2",
            "hook refund:A-1042",
            "activity issue_refund",
            "completed",
        ]
    )
    await expect(vera.locator("#step-1 .traceback")).to_be_visible()
    await expect(vera.locator("#step-1 summary")).to_be_focused()
    await expect(vera.locator("#step-2")).to_contain_text("by ana")
    await button(vera, "Sign out").click()
    await expect(vera.get_by_label("Token")).to_be_visible()


async def test_big_integers_and_markup_are_shown_exactly_and_as_text(open_shop, new_page):
    client, page = open_shop.client, await new_page(viewport=PHONE)
    await client.execute(shop.echo, {"z": BIG, "a": MARKUP}, id=MARKUP, labels={MARKUP: MARKUP})
    await until_explained(await client.start(shop.refund, MARKUP), "hook")
    with pytest.raises(RunFailed):
        await client.execute(shop.fails, MARKUP, id="failed")

    async def is_text():
        await expect(page.locator("main")).to_contain_text(MARKUP)
        return await page.locator("main img, main b").count() == 0 and await fits_the_screen(page)

    for path in ("/approvals", "/runs/failed", "/runs"):
        await page.goto(path)
        assert await is_text(), path
    brand, who = [await page.locator(it).bounding_box() for it in (".brand", ".who")]
    assert who["y"] < brand["y"] + brand["height"], "the header's first row has wrapped"
    await link(page, MARKUP).click()
    for place in ("#input pre", "#result pre"):
        assert await page.text_content(place) == f'{{\n  "z": {BIG},\n  "a": "{MARKUP}"\n}}'
    assert await is_text()

    run = await client.start(shop.talks, id="talk")
    await page.goto("/runs/talk")
    await expect(page.locator("#stream pre")).to_have_text(["A <b>whole</b> answer"])
    await expect(page.locator("#step-1 .step")).to_be_visible()
    await page.get_by_label("Units").fill(str(BIG))
    await page.keyboard.press("Enter")
    assert await run.result() == BIG
    await expect(page.locator("#stream pre").last).to_have_text(f'{{"units":{BIG}}}')


async def test_an_operator_signals_forks_cancels_and_terminates(open_shop, new_page):
    client, page = open_shop.client, await new_page()
    await until_explained(await client.start(shop.refund, "A", id="eu/r"), "hook")
    await page.goto("/")
    await page.keyboard.press("/")
    await page.keyboard.type("eu/r\n")
    await link(page, "Signal").click()
    await button(page, "Reject").click()
    await expect(page.locator("#timeline")).to_contain_text("signal approve")
    await button(page, "Cancel").click()
    await page.keyboard.type("A duplicate\n")
    await expect(page.locator("h1 .badge")).to_have_text("Cancelled")
    await expect(page.locator(".explanation")).to_contain_text("A duplicate")

    await page.locator("#step-2 summary").click()
    await button(page, "Fork from this step").click()
    await expect(page.locator("#step-1 .outcome")).to_have_text("reused")
    await expect(button(page, "Approve")).to_be_visible()
    await button(page, "Terminate").click()
    await button(page, "Terminate the run").click()
    await expect(page.locator("h1 .badge")).to_have_text("Terminated")
