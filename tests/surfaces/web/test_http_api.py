"""The JSON API, as curl and webhooks use it."""

import asyncio
from urllib.parse import quote

import jsonschema_rs

from retoma import RunNotFound
from retoma.v1.run_service_pb2 import RunRequest
from retoma_server.web.rest.routes import ROUTES
from tests.support.event_streams import events
from tests.support.waiting import until, until_explained, until_status
from tests.surfaces.web import shop

API = "/api/v1"
BIG = 2**63 + 1


def error_of(response):
    return response.status_code, response.json()["error"]["type"]


async def test_a_refund_from_start_to_deletion_fits_the_openapi_document(open_shop, http):
    document = (await http.get(f"{API}/openapi.json")).json()
    run_id = "shop/{A} 1042%2F?é"
    values = {"id": quote(run_id, safe=""), "token": "refund:eu/A-1"}

    async def call(verb, path, status=200, **options):
        response = await http.request(verb, API + path.format(**values), **options)
        assert response.status_code == status, response.text
        operation = document["paths"][API + path][verb.lower()]
        checked = [(operation["responses"][str(status)], response.json())]
        if "json" in options:
            checked.append((operation["requestBody"], options["json"]))
        for part, value in checked:
            schema = part["content"]["application/json"]["schema"]
            jsonschema_rs.validate({**schema, "components": document["components"]}, value)
        return response.json()

    start = {"workflow": "refund", "id": run_id, "args": ["eu/A-1"], "labels": {"tier": "a=b"}}
    started = await call("POST", "/runs", 201, json=start | {"deadline": "3 days"})
    described = await open_shop.client._connection.call("Describe", RunRequest(id=run_id))
    assert started == {"id": run_id, "created": True, "execution": described.execution}
    assert not (await call("POST", "/runs", json=start))["created"]
    await until_explained(open_shop.client.run(run_id), "hook")
    (asked,) = (await call("GET", "/approvals"))["approvals"]
    assert (asked["token"], asked["schema"]["required"]) == ("refund:eu/A-1", ["approved"])
    described = await call("GET", "/runs/{id}")
    assert (described["run"]["status"], described["args"]) == ("running", ["eu/A-1"])
    assert described["run"]["closed_at"] is None

    wrong = await http.post(f"{API}/hooks/refund:eu/A-1", json={"approved": "maybe"})
    assert error_of(wrong) == (422, "InvalidPayload") and "'approved'" in wrong.text
    answer = {"json": {"approved": True}, "params": {"on_behalf_of": "ana"}}
    for _ in range(2):
        reply = await call("POST", "/hooks/{token}", headers={"Idempotency-Key": "1"}, **answer)
        assert reply == {"run_id": run_id}
    late = await http.post(f"{API}/hooks/refund%3Aeu%2FA-1", **answer)
    assert error_of(late) == (409, "HookClosed") and "ana" in late.text

    assert (await call("GET", "/runs/{id}/result"))["result"] == "refunded 4200"
    records = (await call("GET", "/runs/{id}/history"))["records"]
    kinds = [event["kind"] for record in records for event in record["events"]]
    assert (kinds[0], kinds[-1]) == ("created", "closed") and "attempt_failed" in kinds
    found = {"status": "failed,completed", "label": "tier=a=b", "created_after": "2020-01-01"}
    assert [it["id"] for it in (await call("GET", "/runs", params=found))["runs"]] == [run_id]
    assert (await call("GET", "/runs", params={"status": "running"}))["runs"] == []
    assert "lanes" in await call("GET", "/queues")
    forked = await call("POST", "/runs/{id}/fork", 201, json={"step": 3, "new_id": "again"})
    assert await open_shop.client.run(forked["id"]).result() == "refunded 4200"
    await call("DELETE", "/runs/{id}")
    assert error_of(await http.get(f"{API}/runs/{values['id']}")) == (404, "RunNotFound")


async def test_payloads_are_kept_exactly(served, http):
    text = f'{{"z": {BIG}, "a": [1.10, 1e400, -0.0], "<b>": "\\u00e9 é \\" ],"}}'
    body = f'{{ "args" : [ {text} ,null],\n"workflow":"unknown", "id":".."}}'
    for encoding in ("utf-8-sig", "utf-16"):
        assert (await http.post(f"{API}/runs", content=body.encode(encoding))).is_success
    assert f'"args":[{text},null]' in (await http.get(f"{API}/runs/-?id=..")).text


async def test_signals_queries_and_events(open_shop, http):
    run = await open_shop.client.start(shop.tally, 2, id="t")
    for _ in range(2):
        path, key = f"{API}/runs/t/signals/counted?delivery=9", {"Idempotency-Key": "k"}
        assert (await http.post(path, json={"units": BIG}, headers=key)).json() == {}
    assert (await http.get(f"{API}/runs/t/queries/seen")).json() == {"result": [BIG]}
    misspelt = await http.post(f"{API}/runs/t/signals/countd", json={"units": 1})
    assert misspelt.status_code == 422 and "Did you mean 'counted'" in misspelt.text
    await http.post(f"{API}/runs/t/signals/counted", json={"units": 1})
    assert await run.result() == [BIG, 1]

    listening = await open_shop.client.start(shop.listens)
    assert (await http.post(f"{API}/events/counted", json={"units": 7})).status_code == 200
    assert await listening.result() == shop.Count(units=7)


async def test_a_repeated_key_starts_one_run_and_it_can_be_stopped(open_shop, http):
    for verb, status in (("cancel", "cancelled"), ("terminate", "terminated")):
        start = {"json": {"workflow": "naps"}, "headers": {"Idempotency-Key": verb}}
        first, second = [await http.post(f"{API}/runs", **start) for _ in range(2)]
        assert (first.status_code, second.status_code) == (201, 200)
        assert first.json()["id"] == second.json()["id"]
        await http.post(f"{first.headers['Location']}/{verb}", json={"reason": "a mistake"})
        outcome = (await http.get(f"{first.headers['Location']}/result")).json()
        assert outcome["status"] == status and "a mistake" in outcome["failure"]["message"]


async def test_execute_takes_the_smaller_budget(open_shop, http):
    async def left(body, headers):
        body = {"workflow": "budget", **body}
        return (await http.post(f"{API}/execute", json=body, headers=headers)).json()["result"]

    assert await left({}, {}) is None
    assert 100 < await left({"deadline": "1h"}, {"Retoma-Budget-Ms": "200000"}) <= 200
    assert 200 < await left({"deadline": 300}, {"Retoma-Budget-Ms": "900000"}) <= 300
    late = await http.post(f"{API}/execute", json={"workflow": "naps", "deadline": "50ms"})
    assert (late.status_code, late.json()["status"]) == (200, "timed_out")

    run = await open_shop.client.start(shop.naps, id="n")
    waited = await http.get(f"{API}/runs/n/result", headers={"Retoma-Budget-Ms": "50"})
    assert error_of(waited) == (504, "DeadlineExceeded")
    assert (await run.describe()).status == "running"


async def test_hanging_up_cancels_execute(open_shop, http):
    call = asyncio.create_task(http.post(f"{API}/execute", json={"workflow": "naps", "id": "n"}))
    run = open_shop.client.run("n")

    async def napping():
        try:
            return "timer" in (await run.describe()).explanation
        except RunNotFound:
            return False

    await until(napping)
    call.cancel()
    await until_status(run, "cancelled")


async def test_server_sent_events_reset_resume_and_end(open_shop, http):
    assert error_of(await http.get(f"{API}/runs/t/streams/default")) == (404, "RunNotFound")
    run = await open_shop.client.start(shop.talks, id="t")
    got = []
    async with http.stream("GET", f"{API}/runs/t/streams/default") as response:
        assert response.headers["Content-Type"].startswith("text/event-stream")
        async for event in events(response):
            got.append(event)
            if "whole" in event[2].get("value", ""):
                await run.signal(shop.counted, shop.Count(units=BIG))
    assert [name for name, *_ in got] == ["chunk", "reset", "chunk", "end"]
    assert got[0][2]["source"] == got[1][2]["source"] != got[2][2]["source"]
    assert got[-1][2] == {"id": "t", "status": "completed", "result": BIG}
    resuming = {"Last-Event-ID": got[1][1]}
    async with http.stream("GET", f"{API}/runs/t/streams/default", headers=resuming) as response:
        assert [event async for event in events(response)] == got[2:]


async def test_an_observer_is_not_a_caller_who_keeps_the_run_alive(open_shop, http):
    await open_shop.client.start(shop.naps, id="n", abandon_after=0.5)
    async with http.stream("GET", f"{API}/runs/n/streams/default?observe=true") as response:
        assert [data["status"] async for *_, data in events(response)] == ["cancelled"]


async def test_bad_requests_are_refused_by_name(served, http):
    for body, status, said in [
        (b'{"workflow": "w",}', 400, "not JSON"),
        (b"\xff\xfe\xfd", 400, "not text"),
        (b"[]", 400, "JSON object"),
        (b"", 400, "name is empty"),
        (b"[" * 200_000, 400, "nested too deeply"),
        (b'{"workflw": "w"}', 400, "Did you mean 'workflow'"),
        (b'{"workflow": 5}', 400, "must be a string"),
        (b'{"workflow": "\\ud800"}', 400, "surrogate"),
        (b'{"workflow": "w", "labels": {"a": "\\ud800"}}', 400, "surrogate"),
        (b'{"workflow": "w", "args": {}}', 400, "must be a list"),
        (b'{"workflow": "w", "args": [NaN]}', 400, "NaN"),
        (b'{"workflow": "w", "args": ["\\ud800"]}', 422, "argument 1"),
        (b'{"workflow": "w", "labels": {"a": 1}}', 400, "are strings"),
        (b'{"workflow": "w", "deadline": "soon"}', 400, "deadline 'soon'"),
        (b'{"workflow": "w", "deadline": true}', 400, "deadline"),
        (b'{"workflow": "w", "deadline": 1e999}', 400, "deadline"),
        (b'{"workflow": "w", "delay": -1}', 400, "negative"),
        (b" " * 18_000_000, 413, "over the limit"),
    ]:
        response = await http.post(f"{API}/runs", content=body)
        assert response.status_code == status, (body[:60], response.text)
        assert said in response.json()["error"]["message"], body[:60]
    for path, status, said in [
        ("/runs?status=done", 400, "choose from running"),
        ("/runs?label=x", 400, "NAME=VALUE"),
        ("/runs?page_size=-1", 400, "whole number"),
        ("/runs?created_after=yesterday", 400, "give a time"),
        ("/runs?created_after=nan", 400, "created_after"),
        ("/runs?workflw=w", 400, "Did you mean 'workflow'"),
        ("/runs?namespace=a/b", 400, "namespace"),
        ("/runs/a%00b", 400, "unprintable"),
        ("/runs/%ff", 404, "%"),
        ("/runs/a/b", 404, "%2F"),
        ("/execute", 405, "takes POST"),
    ]:
        response = await http.get(API + path)
        assert response.status_code == status, (path, response.text)
        assert said in response.json()["error"]["message"], path
    assert (await http.get(f"{API}/runs")).json()["runs"] == []


async def test_roles_are_those_of_grpc(guarded_shop, http):
    await until_explained(await guarded_shop.client.start(shop.refund, "A", id="r"), "hook")
    ana = {"Authorization": f"Bearer {guarded_shop.tokens['ana']}"}
    for route in ROUTES:
        path = API + route.path.format(id="r", name="x", token="x", key="x", step=1)
        assert error_of(await http.request(route.verb, path)) == (401, "Unauthenticated")
        if route.method not in ("Approvals", "Decisions", "Resume", "Signal"):
            assert (await http.request(route.verb, path, headers=ana)).status_code == 403, route
    answered = await http.post(f"{API}/hooks/refund:A", json={"approved": True}, headers=ana)
    assert answered.status_code == 200
    await guarded_shop.client.run("r").result()
    assert "ana" in [event.actor for event in await guarded_shop.client.run("r").history()]
