"""Other sites get nothing out of a visitor's browser, also on a server without tokens."""

import pytest


@pytest.fixture
async def named(cluster):
    return await cluster.start(allowed_hosts="Retoma.example:8443, *.corp.example")


async def test_only_known_hosts_are_served_but_probes_work_under_any(named, http):
    served = ["localhost:1", "[::1]:7467", "10.1.2.3", "RETOMA.example.", "a.corp.example"]
    foreign = [
        "other.example",
        "retoma.example.other.example",
        "xcorp.example",
        "[x",
        "127.0.0.1.x",
    ]
    for host in served + foreign:
        for path in ("/runs", "/api/v1/runs"):
            response = await http.get(path, headers={"Host": host})
            assert response.status_code == (200 if host in served else 403), host
            assert host in served or "--allowed-hosts" in response.text
        for path in ("/healthz", "/readyz", "/metrics"):
            assert (await http.get(path, headers={"Host": host})).status_code == 200


async def test_requests_from_other_sites_are_refused(served, http):
    await served.client.start("waits", id="r")
    link = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"}
    for headers in (
        {"Origin": "https://other.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "same-site"},
        link,
    ):
        for path in ("/api/v1/runs/r/terminate", "/runs/r/terminate", "/approvals", "/sign-in"):
            assert (await http.post(path, headers=headers)).status_code == 403, (path, headers)
        assert (await http.get("/api/v1/runs/r", headers=headers)).status_code == 403
    assert (await served.client.run("r").describe()).status == "running"
    page = await http.get("/runs/r", headers=link)
    assert page.status_code == 200
    assert "default-src 'none'" in page.headers["Content-Security-Policy"]
    own = {"Origin": served.main.http_url}
    assert (await http.post("/runs/r/terminate", headers=own)).status_code == 303
    assert (await served.client.run("r").describe()).status == "terminated"


async def test_signing_in_leads_only_to_this_server(guarded_shop, http):
    token = guarded_shop.tokens["root"]
    for then, expected in (("/runs/r?step=2", "/runs/r?step=2"), ("//other.example", "/")):
        response = await http.post("/sign-in", data={"token": token, "then": then})
        assert response.headers["Location"] == expected
        assert "HttpOnly" in response.headers["Set-Cookie"]
