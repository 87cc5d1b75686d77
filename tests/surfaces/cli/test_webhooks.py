"""`retoma webhook`, `retoma trigger` and `retoma events`, and the example that uses them."""

import importlib
import json
import os
import sys

import httpx
import pytest
from aiohttp.test_utils import TestServer

from retoma import RunCancelled
from tests.features.triggers import app, senders
from tests.support.paths import ROOT
from tests.support.processes import run_cli
from tests.support.waiting import until, until_explained


@pytest.fixture
async def http(served):
    async with httpx.AsyncClient(base_url=served.main.http_url, trust_env=False, timeout=50) as it:
        yield it


async def test_a_webhook_from_its_creation_to_its_deletion(retoma, served, http):
    await served.worker(app)
    path = (await retoma("webhook", "create", "placed", "--scheme", "url")).out.strip()
    secret = path.removeprefix("/webhooks/placed/")
    for event in (app.order("A"), app.order("\x1b[2J"), {}):
        assert (await http.post(path, json=event)).is_success
    await app.settled(served.client, "placed")
    shown = (await retoma("webhook", "deliveries", "placed")).out
    assert all(it in shown for it in ("order-A", "refused", "unprintable", "matched no trigger"))
    assert "\x1b" not in shown
    newest = (await retoma("events", "placed", "--json", "--limit", "1")).json
    assert [it["preview"] for it in newest] == ["{}"]
    assert "on event 'placed' (" in (await retoma("show", "order-A")).out
    assert "order-{order_id}" in (await retoma("trigger", "list")).out
    assert "stop the worker" in (await retoma("trigger", "remove", "fulfil")).err

    listed = (await retoma("webhook", "list")).out + (await retoma("webhook", "list", "--json")).out
    assert "/webhooks/placed/SECRET" in listed and secret not in listed
    rotated = (await retoma("webhook", "rotate", "placed", "--overlap", "0", "--json")).json
    assert [(await http.post(it)).status_code for it in (path, rotated["path"])] == [401, 200]
    assert (await retoma("webhook", "delete", "placed")).status == 0
    assert "no webhook 'placed'" in (await retoma("webhook", "delete", "placed")).err


async def test_a_senders_secret_comes_from_a_file_and_is_never_printed(retoma, http, tmp_path):
    create = "webhook", "create", "s", "--scheme", "slack", "--namespace", "shop"
    assert "--secret-file" in (await retoma(*create)).err
    mistaken = await retoma(*create, "--secret-file", senders.SECRET)
    (file := tmp_path / "secret").write_text(f"{senders.SECRET}\n")
    made = await retoma(*create, "--secret-file", file)
    assert (mistaken.status, made.out) == (1, "/webhooks/s?namespace=shop\n")
    assert senders.SECRET not in mistaken.err + made.err
    assert (await http.post(made.out.strip(), content="{}", headers=senders.slack("{}"))).is_success


async def test_a_secret_file_is_read_as_editors_and_shells_save_it(retoma, http, tmp_path):
    file = tmp_path / "secret"
    for encoding in ("utf-8-sig", "utf-16"):  # Notepad's, and that of `>` in Windows PowerShell
        file.write_text(f"{senders.SECRET} \r\n", encoding)
        await retoma("webhook", "create", encoding, "--scheme", "slack", "--secret-file", file)
        answer = await http.post(f"/webhooks/{encoding}", content="{}", headers=senders.slack("{}"))
        assert answer.is_success


@pytest.mark.slow
async def test_no_secret_reaches_the_servers_log_or_metrics(processes):
    server = await processes.server("--log-level", "debug")
    path = (await processes.cli("webhook", "create", "w", "--scheme", "url")).out.strip()
    async with httpx.AsyncClient(base_url=server.http_url, trust_env=False, timeout=50) as http:
        answers = [
            await http.post(path),
            await http.post(path, content="{"),
            await http.get(path),
            await http.post(f"{path}/more"),
            await http.get("/metrics"),
        ]
    assert [it.status_code for it in answers] == [200, 422, 405, 404, 200]
    assert 'retoma_webhook_requests_total{outcome="malformed"} 1' in answers[-1].text
    assert path.rpartition("/")[2] not in server.log + "".join(it.text for it in answers)


@pytest.mark.slow
async def test_a_signed_dispute_starts_the_refund_agent(served, http, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    for name in [name for name in os.environ if name.startswith("ANTHROPIC_")]:
        monkeypatch.delenv(name)
    disputes, payments = map(importlib.import_module, ("disputes", "payments"))
    client, secret = served.client, "whsec_example"
    env = {"RETOMA_ADDRESS": served.main.address, "RETOMA_HTTP_URL": served.main.http_url}

    async def send(kind):
        dispute = {"id": "dp_2", "amount": 900, "reason": "general", "metadata": {}}
        dispute["status"] = "warning_needs_response"
        body = json.dumps({"id": f"evt_{kind}", "type": kind, "data": {"object": dispute}})
        headers = senders.stripe(body, secret)
        assert (await http.post("/webhooks/stripe", content=body, headers=headers)).is_success
        await app.settled(client, "stripe")

    async def until_asking(dispute, refund):
        await until(lambda: anext(client.runs(parent=dispute), None))
        await until_explained(client.run(refund), "approve")

    async with TestServer(payments.payments_app()) as bank:
        monkeypatch.setenv("PAYMENTS_URL", str(bank.make_url("")))
        worker = await served.worker(disputes, verify=True)
        create = "webhook", "create", "stripe", "--scheme", "stripe", "--secret-file", "-"
        made = await run_cli(*create, stdin=f"{secret}\n", env=env | {"RETOMA_PATIENCE": 30})
        assert made.status == 0, made.err
        for _ in range(2):
            sent = await run_cli("examples/disputes.py", secret, program=[sys.executable], env=env)
            assert sent.out == "200 OK\n", sent.err
        await send("charge.succeeded")
        await until_asking("dispute-dp_1", "refund-A-1042")
        await client.run("refund-A-1042").signal("approve", {"approved": True})
        assert await client.run("dispute-dp_1").result() == "re_1"

        await send("charge.dispute.created")
        await until_asking("dispute-dp_2", "refund-dp_2")
        await send("charge.dispute.closed")
        with pytest.raises(RunCancelled):
            await client.run("refund-dp_2").result()
        books = (await http.get(str(bank.make_url("/refunds")))).json()
        await served.stop(worker)
    assert books["refunds"] == [{"id": "re_1", "order_id": "A-1042", "cents": 4200}]
