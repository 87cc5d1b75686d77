"""The console's Retry button."""

from playwright.async_api import expect

from tests.features.recovery import app
from tests.surfaces.web.browsing import button


async def test_a_failed_run_is_retried(served, new_page):
    app.world.reset()
    await served.worker(app)
    run = await app.failed(served.client, app.chain, list("ab"), at="b")
    page = await new_page()
    await page.goto(f"/runs/{run.id}")
    await button(page, "Retry").click()
    await button(page, "Retry the run").click()
    await expect(page.get_by_text("The run goes on")).to_be_visible()
    assert await run.result() == list("AB")
    await expect(page.get_by_text("retried chain")).to_be_visible()
    await expect(button(page, "Retry")).to_have_count(0)
    assert app.world.done == list("ab")
