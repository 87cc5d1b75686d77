"""What only a browser shows of a run's page: stillness, scrolling, unfolding and streams."""

import pytest
from playwright.async_api import expect

from retoma import Retry, RunFailed, Signal, activity, activity_info, emit, step, workflow
from tests.features.workflows import stuck
from tests.support.waiting import until_described, until_explained
from tests.surfaces.web import shop, test_conversations
from tests.surfaces.web.browsing import PHONE, button, fits_the_screen, in_both_browsers
from tests.surfaces.web.test_run_page import raises_at_the_end

more = Signal("more", int)


@workflow(signals=[more])
async def grows() -> None:
    async def nothing() -> None: ...

    while True:
        for _ in range(await more.receive()):
            await step("tick", nothing)


@activity
async def speaks(text: str) -> None:
    await emit(text)


@activity(retry=Retry(first_delay=0.01))
async def rambles() -> None:
    if activity_info().attempt == 1:
        for _ in range(5200):
            await emit("bad " * 8)
        raise ConnectionError("cut off")
    await emit("A good second try.")


@workflow
async def narrates(opening: str) -> None:
    await speaks(opening)
    await rambles()


async def top_of(locator):
    return (await locator.bounding_box())["y"]


async def test_rows_stay_still_under_the_pointer_and_a_step_is_scrolled_to(served, new_page):
    await served.worker(grows, shop)
    run = await served.client.start(grows, id="r")
    await run.signal(more, 230)
    await until_described(run, lambda it: "signal" in it.explanation)
    page = await new_page()
    await page.goto("/runs/r")
    await expect(page.locator("#step-230")).to_be_attached()
    await page.get_by_label("Go to step").fill("220")
    await page.keyboard.press("Enter")
    await expect(page.locator("#step-220[open] > summary")).to_be_in_viewport()

    await page.goto("/runs/r")
    row = page.locator("#step-140 > summary")
    await row.hover()
    top = await top_of(row)
    await run.signal(more, 50)
    await expect(page.locator("#rows")).to_contain_text("of 284")
    assert await top_of(row) == pytest.approx(top, abs=1)
    await run.terminate()  # which takes the signal's card away, and adds a warning
    await expect(page.locator("h1 .badge")).to_have_text("Terminated")
    assert await top_of(row) == pytest.approx(top, abs=1)

    for name in "ab":
        await served.client.start(shop.naps, id=name)
    await page.goto("/runs?status=running")
    await page.locator("#run-a").hover()
    top = await top_of(page.locator("#run-a"))
    await served.client.start(shop.naps, id="c")
    await served.client.run("b").terminate()
    await expect(page.locator("#run-b.gone .badge")).to_be_hidden()
    await expect(page.locator("#run-b.gone")).to_be_visible()
    assert await top_of(page.locator("#run-a")) == top and not await page.locator("#run-c").count()
    await page.mouse.move(0, 0)
    await expect(page.locator("#listed .name")).to_have_text(["c", "a"])


async def test_good_text_outlasts_an_attempt_that_rambles_and_fails(served, new_page):
    await served.worker(narrates, speaks, rambles)
    page = await new_page()
    await served.client.execute(narrates, "The good opening.", id="r")
    await page.goto("/runs/r")
    await expect(page.locator("#stream pre")).to_have_text("The good opening.A good second try.")
    await expect(page.locator("#stream")).to_contain_text("did not finish was withdrawn")

    await served.client.execute(narrates, "First words." + " and on" * 20_000, id="long")
    await page.goto("/runs/long")
    await expect(page.locator("#stream pre")).to_contain_text("A good second try.")
    await button(page, "Show earlier text").click()
    await expect(page.locator("#stream pre")).to_contain_text("First words.")


async def test_a_long_error_takes_one_line_on_a_phone(served, new_page):
    await served.worker(raises_at_the_end)
    with pytest.raises(RunFailed):
        await served.client.execute(raises_at_the_end, 0, id="r")
    page = await new_page(viewport=PHONE)
    await page.goto("/runs/r")
    assert (await page.locator(".explanation").bounding_box())["height"] < 30
    await page.locator(".explanation summary").press("Enter")
    assert len(await page.inner_text(".explanation pre")) > 7740 and await fits_the_screen(page)


@in_both_browsers
async def test_children_and_conversations_open_in_place_by_keyboard(served, new_page):
    await served.worker(*stuck.ALL, *test_conversations.ALL)
    await until_explained(
        await served.client.start(stuck.branch, "r", 1, ["blocked"], id="r"), "Its"
    )
    page = await new_page()
    await page.goto("/runs/r")
    for child in ("r.b", "r.b.0"):
        await page.get_by_label(f"Steps of {child}", exact=True).press("Enter")
    await expect(page.locator("#step-1-1-1 .title")).to_have_text("activity charge")
    await expect(page.get_by_label("Steps of r.b.0", exact=True)).to_be_focused()
    await page.get_by_label("Steps of r.b", exact=True).click()
    await expect(page.locator(".nested")).to_have_count(0)

    await test_conversations.chat_in_openais_shape(served.client)
    await page.goto("/runs/chat")
    await page.locator("#step-1 > summary").press("Enter")
    await expect(page.locator("#step-1 .message.user")).to_contain_text("<b>A-1</b>")
    assert not await page.locator("main b").count()
