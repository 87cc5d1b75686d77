"""Driving the console in Chromium."""

import shutil

import pytest
from playwright.async_api import async_playwright, expect

PHONE = {"width": 375, "height": 700}

expect.set_options(timeout=30_000)


@pytest.fixture
async def new_page(cluster):
    """Opens pages that share no cookies. A script error or a breach of the policy fails."""
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "these tests need Chromium on PATH: apt-get install chromium"
    faults = []

    async def opener(**options):
        page = await browser.new_page(base_url=cluster.main.http_url, **options)
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("console", lambda it: "Security Policy" in it.text and faults.append(it.text))
        return page

    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=path,
            args=[
                "--disable-background-networking",
                "--no-proxy-server",
                "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            ],
        )
        yield opener
        await browser.close()
    assert not faults


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


async def sign_in(page, token, path="/"):
    await page.goto(path)
    await page.get_by_label("Token").fill(token)
    await button(page, "Sign in").click()


async def lose_the_reply(route):
    """A route handler that lets the request reach the server, and then cuts the connection."""
    await route.fetch(max_redirects=0)
    await route.abort()


async def fits_the_screen(page):
    return await page.locator("html").evaluate("it => it.scrollWidth <= it.clientWidth")
