"""The console and the HTTP API work under `/retoma/`, on two servers behind proxies with TLS."""

import re
from collections import Counter
from html import unescape

import httpx
import pytest
from playwright.async_api import expect

from tests.support.balancers import Balancer
from tests.support.waiting import until_explained
from tests.surfaces.web import awkward, shop
from tests.surfaces.web.browsing import button, in_both_browsers, link, sign_in
from tests.surfaces.web.conftest import TOKENS
from tests.surfaces.web.test_answers import asking
from tests.surfaces.web.test_every_page import unvisited

pytestmark = [pytest.mark.programs, pytest.mark.timeout(400)]

_ADDRESS = re.compile(
    r'\s(href|src|action|formaction|data-stream|data-conversation)="([^"#][^"]*)"'
)
# Links to pages of one kind are all checked, and so many of them are followed.
_FOLLOWED = 2

STRIPPING = {"http://retoma_http;": "http://retoma_http/;"}


async def behind(cluster, processes, balancer, **settings):
    cluster.main = await cluster.server(public_url=balancer.http_url, **settings)
    cluster.client = await cluster.connect(cluster.main, token=TOKENS["root"] if settings else None)
    other = await cluster.server(public_url=balancer.http_url, **settings)
    await balancer.start(processes, [cluster.main, other])


def client_of(balancer):
    origin = balancer.http_url.removesuffix("/retoma")
    return httpx.AsyncClient(
        base_url=origin, verify=balancer.ssl_context, trust_env=False, timeout=50
    )


def kind_of(address):
    """Return an address without its ids and its query's values."""
    url = httpx.URL(address)
    path = re.sub(r"/(runs|approvals|bulks)/[^/]+", r"/\1/ID", url.raw_path.decode().split("?")[0])
    return path, frozenset(url.params)


async def test_every_page_and_all_that_it_links_to(cluster, processes, tmp_path):
    nginx = Balancer("nginx", tmp_path, changes=STRIPPING)
    await behind(cluster, processes, nginx)
    async with httpx.AsyncClient(base_url=cluster.main.http_url, trust_env=False) as direct:
        pages = [
            it.removeprefix("/retoma") for it in (await awkward.fill(cluster, direct)).values()
        ]
    assert not unvisited(pages)
    await asking(cluster.client, shop.refund, "A-1", id="eu/A 1?%")
    waiting = [f"/retoma{it}" for it in ("/", *pages, "/runs?id=eu%2FA+1%3F%25")]
    seen, kinds = set(waiting), Counter()
    async with client_of(nginx) as http:
        for address in waiting:
            page = await http.get(address, follow_redirects=True)
            assert page.status_code == 200, (address, page.text[-800:])
            found = [("href", it.headers["Location"]) for it in page.history]
            if page.headers["Content-Type"].startswith("text/html"):
                found += _ADDRESS.findall(page.text)
            for attribute, target in found:
                target = unescape(target).partition("#")[0]
                if target.startswith("https://shop.example/"):  # which a run's data has
                    continue
                assert target.startswith("/retoma/") and "/retoma/retoma" not in target, (
                    address,
                    target,
                )
                if attribute in ("href", "src", "data-conversation") and target not in seen:
                    seen.add(target)
                    kinds[kind_of(target)] += 1
                    waiting += [target] * (kinds[kind_of(target)] <= _FOLLOWED)
    paths = {path for path, _ in kinds}
    assert {"/retoma/decisions.csv", "/retoma/api/v1/runs/ID/history"} <= paths


@pytest.mark.parametrize("kind", ["nginx", "haproxy"])
async def test_the_api_its_document_and_its_streams(cluster, processes, tmp_path, kind):
    balancer = Balancer(kind, tmp_path)
    await behind(cluster, processes, balancer)
    await cluster.worker(shop)
    async with client_of(balancer) as http:
        document = (await http.get("/retoma/api/v1/openapi.json")).json()
        assert document["servers"] == [{"url": "/retoma"}] and "/api/v1/runs" in document["paths"]
        started = await http.post("/retoma/api/v1/runs", json={"workflow": "talks", "id": "eu/1"})
        assert started.status_code == 201
        assert (await http.get(started.headers["Location"])).json()["run"]["id"] == "eu/1"
        # The run is still open, so a proxy that held the stream back would give nothing.
        events = "/retoma/api/v1/runs/-/streams/default?id=eu%2F1&observe=true"
        async with http.stream("GET", events) as stream:
            assert await anext(it async for it in stream.aiter_lines() if it == "event: chunk")
        missing = await http.get("/retoma/api/v1/nothing")
        assert "/retoma/api/v1/openapi.json" in missing.text


@in_both_browsers
@pytest.mark.parametrize(
    ("kind", "changes"), [("nginx", {}), ("nginx", STRIPPING), ("haproxy", {})]
)
async def test_an_approval_in_a_browser(cluster, processes, tmp_path, new_page, kind, changes):
    balancer = Balancer(kind, tmp_path, changes=changes)
    entries = f"root:admin:{TOKENS['root']},ana:client:{TOKENS['ana']}"
    await behind(cluster, processes, balancer, auth=True, bootstrap_tokens=entries)
    await cluster.worker(shop)
    run = await asking(cluster.client, shop.refund, "A-1042", id="eu/A-1042")
    await until_explained(await cluster.client.start(shop.talks, id="talk"), "signal")
    page, asked = await new_page(ignore_https_errors=True), []
    page.on("request", lambda it: asked.append(it.url))

    await sign_in(page, TOKENS["ana"], f"{balancer.http_url}/approvals?search=A-1042")
    await expect(page).to_have_url(f"{balancer.http_url}/approvals?search=A-1042")
    [cookie] = await page.context.cookies()
    assert (cookie["path"], cookie["secure"], cookie["httpOnly"]) == ("/retoma", True, True)
    await button(page, "Approve").click()
    await expect(page.get_by_text("Your answer was sent")).to_be_visible()
    assert await run.result() == "refunded 4200"
    await expect(page.get_by_text("No open approval fits")).to_be_visible()

    await link(page, "Decisions").click()
    await expect(page.get_by_text("Answered by ana")).to_be_visible()
    await link(page, "eu/A-1042").click()
    await expect(page.get_by_role("heading", name="eu/A-1042 Completed")).to_be_visible()
    await link(page, "Runs").click()
    await link(page, "talk").click()
    await expect(page.locator("#stream pre").first).not_to_be_empty()

    await button(page, "Sign out").click()
    await expect(button(page, "Sign in")).to_be_visible()
    assert await page.context.cookies() == []
    assert [it for it in asked if not it.startswith(f"{balancer.http_url}/")] == []
