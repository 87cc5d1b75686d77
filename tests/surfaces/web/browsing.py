"""Driving the console in Chromium and Firefox."""

import re
import shutil

import pytest
from playwright.async_api import async_playwright, expect

PHONE = {"width": 375, "height": 700}
_POLICY = re.compile("Security.Policy")

expect.set_options(timeout=30_000)


# Runs a test that has `new_page` once in each browser. Any other has only Chromium.
in_both_browsers = pytest.mark.parametrize("new_page", ["chromium", "firefox"], indirect=True)

# Playwright's own profile already does without updates, Safe Browsing and health reports.
_OFFLINE_FIREFOX = {
    "app.normandy.enabled": False,
    "browser.region.network.url": "",
    "dom.push.connection.enabled": False,
    "extensions.systemAddon.update.enabled": False,
    "network.captive-portal-service.enabled": False,
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.trr.mode": 5,
    "toolkit.telemetry.enabled": False,
    "toolkit.telemetry.unified": False,
}


def _installed(*names):
    path = next(filter(None, map(shutil.which, names)), None)
    assert path, f"these tests need {' or '.join(names)} on PATH: apt-get install {names[0]}"
    return path


async def launch(playwright, name):
    """Start the system's own browser, which can look up no host's name."""
    if name == "firefox":
        # This channel speaks WebDriver BiDi, so it needs neither a patched build nor a driver.
        return await playwright.firefox.launch(
            channel="moz-firefox",
            executable_path=_installed("firefox-esr", "firefox"),
            firefox_user_prefs=_OFFLINE_FIREFOX,
        )
    return await playwright.chromium.launch(
        executable_path=_installed("chromium", "chromium-browser"),
        args=[
            "--disable-background-networking",
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ],
    )


@pytest.fixture
async def new_page(cluster, request):
    """Opens pages that share no cookies. A script error or a breach of the policy fails."""
    faults = []

    async def opener(**options):
        page = await browser.new_page(base_url=cluster.main.http_url, **options)
        page.on("pageerror", lambda it: faults.append(it))
        page.on("dialog", lambda it: faults.append(it))
        page.on("console", lambda it: _POLICY.search(it.text) and faults.append(it.text))
        return page

    async with async_playwright() as playwright:
        browser = await launch(playwright, getattr(request, "param", "chromium"))
        yield opener
        await browser.close()
    assert not faults


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def link(page, name):
    return page.get_by_role("link", name=name, exact=True)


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
