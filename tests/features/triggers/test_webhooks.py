"""Webhooks on a real server: from a signed request to the run that it starts."""

import asyncio
import json

import httpx
import pytest

from retoma import InvalidArgument, PermissionDenied, Unavailable
from retoma.v1.history_pb2 import Empty
from retoma.v1.triggers_pb2 import DeleteWebhookRequest
from retoma_server.api import deliveries, tokens
from retoma_server.core.quotas import Limits
from retoma_server.engine.config import Config
from retoma_server.store.encryption.keys import Key
from retoma_server.store.postgres.database import Database
from retoma_server.store.postgres.key_registry import cipher_for
from retoma_server.store.postgres.rotation import Rotation
from retoma_server.web import webhooks
from tests.features.triggers import app, senders
from tests.features.triggers.app import Order, listed, order, reactions, settled, states
from tests.features.triggers.senders import SECRET, SIGNERS, create, rotate, secret_for
from tests.support.dumps import sql, traces
from tests.support.waiting import until


def body_of(id, **fields):
    return json.dumps({"id": id, "event_id": id} | order(id) | fields)


@pytest.fixture
async def post(cluster):
    """Posts to `cluster.main`."""
    async with httpx.AsyncClient(trust_env=False, verify=False, timeout=50) as http:

        def post(path, body, headers=None):
            return http.post(
                f"{cluster.main.http_url}/webhooks/{path}", content=body, headers=headers
            )

        yield post


def counted(server):
    [metric] = server.engine.metrics.webhook_requests.collect()
    return {
        it.labels["outcome"]: it.value
        for it in metric.samples
        if it.name.endswith("total") and it.value
    }


async def test_each_sender_starts_one_run_however_often_it_delivers(served, post):
    client = served.client
    await served.worker(app)
    for scheme in (*SIGNERS, "url"):
        await create(client, "placed", scheme)
        body, path = body_of(scheme), f"placed/{SECRET}" if scheme == "url" else "placed"
        for _ in range(2):
            signed = SIGNERS[scheme](body, id=scheme) if scheme in SIGNERS else {}
            response = await post(path, body, signed | {"Idempotency-Key": scheme})
            assert (response.status_code, response.text) == (200, "")
            assert (await listed(client, "placed"))[-1].id == scheme
        await client._connection.call("DeleteWebhook", DeleteWebhookRequest(id="placed"))
        assert (await post(path, body, signed)).status_code == 404
    assert await settled(client, "placed") == [
        ("done", f"order-{it}", "") for it in (*SIGNERS, "url")
    ]
    assert counted(served.main) == {"accepted": 5, "repeated": 5, "unknown": 5}


async def test_another_body_under_a_used_idempotency_key_is_refused(served, post):
    await create(served.client, "w", "url")
    bodies = '{"a": 1, "b": 2}', '{"b":2,"a":1}', '{"a": 2, "b": 2}'
    answers = [await post(f"w/{SECRET}", it, {"Idempotency-Key": "k"}) for it in bodies]
    assert [it.is_success for it in answers] == [True, True, False]
    assert "other values" in answers[-1].text
    assert len(await listed(served.client, "w")) == 1


async def test_a_cancel_is_not_overtaken_by_what_its_sender_does_next(served, post, monkeypatch):
    await served.worker(app)
    await create(served.client, "withdrawn", "url")
    await served.client.publish(app.placed, order("A"))
    store = served.main.engine.store.reactions
    pending = store.pending

    async def busy(*args):
        for _ in range(30):
            found = await pending(*args)
        return found

    monkeypatch.setattr(store, "pending", busy)
    monkeypatch.setattr(deliveries, "_PATIENCE", 50)
    assert (await post(f"withdrawn/{SECRET}", body_of("A"))).is_success
    assert states(await reactions(served.client, "withdrawn")) == ["done"]


async def test_a_sender_is_answered_although_the_runs_cannot_be_started(served, post, monkeypatch):
    async def stuck(subjects):
        await asyncio.Event().wait()

    await create(served.client, "placed", "url")
    monkeypatch.setattr(served.main.engine.triggers, "carry_out", stuck)
    assert (await post(f"placed/{SECRET}", body_of("A"))).is_success


async def test_what_is_refused_is_counted_and_stores_nothing(cluster, post):
    await cluster.start(engine=Config(limits=Limits(webhook_bytes=1000)))
    await create(cluster.client, "placed", "stripe")
    good, large, deep = body_of("A"), body_of("A", text="x" * 1000), '{"id":"a","a":%s}'
    deep %= "[" * 200 + "]" * 200

    async def in_chunks():
        yield large.encode()

    for path, body, headers, status in [
        ("placed", good, {}, 401),
        ("placed", good, senders.stripe(good, secret_for("other")), 401),
        ("placed", good, senders.stripe(good, age=400), 401),
        ("placed", large, senders.stripe(large), 413),
        ("placed", in_chunks(), senders.stripe(large), 413),
        *(("placed", it, senders.stripe(it), 422) for it in ("{", "{}", deep)),
        ("placed", '{"id": "\\u0000"}', senders.stripe('{"id": "\\u0000"}'), 400),
        ("placed?namespace=other", good, senders.stripe(good), 404),
        (f"placed/{SECRET}", good, senders.stripe(good), 404),
        ("a%00b", good, {}, 404),
    ]:
        response = await post(path, body, headers)
        assert response.status_code == status, response.text
        assert response.json()["error"]["message"] and SECRET not in response.text
    assert await sql(cluster.database_url, "SELECT FROM retoma.events") == []
    refusals = {"bad_signature": 2, "stale": 1, "too_large": 2, "malformed": 4, "unknown": 3}
    assert counted(cluster.main) == refusals


@pytest.mark.slow
async def test_the_answer_waits_for_the_commit_and_a_lost_one_is_harmless(
    served, post, monkeypatch
):
    await served.worker(app)
    await create(served.client, "placed", "stripe")
    events, body = served.main.engine.store.events, body_of("A", audit=1)
    add = events.add

    async def before(event):
        raise Unavailable("the connection was lost")

    async def after(event):
        await before(await add(event))

    for fault, status, stored in ((before, 503, 0), (after, 503, 1), (add, 200, 1)):
        monkeypatch.setattr(events, "add", fault)
        assert (await post("placed", body, senders.stripe(body))).status_code == status
        assert len(await listed(served.client, "placed")) == stored
    assert states(await settled(served.client, "placed")) == ["done", "done"]


async def test_an_event_of_another_kind_is_kept_and_reaches_no_wait_that_it_does_not_fit(
    served, post
):
    await served.worker(app)
    await create(served.client, "paid", "standard")
    run = await served.client.start(app.fulfil, Order(order_id="A", cents=3))
    for id, fields in enumerate(({"other": 1}, {"order_id": "A", "cents": "x"}, {"order_id": "A"})):
        body = json.dumps(fields)
        assert (await post("paid", body, senders.standard(body, id=str(id)))).status_code == 200
    assert await run.result() == 3
    assert [event.kind for event in await run.history()].count("rejected") == 1


async def test_handshakes_are_answered_and_publish_nothing(served, post):
    for scheme in ("slack", "github", "standard"):
        await create(served.client, scheme, scheme)
    body = '{"type": "url_verification", "challenge": "<b>"}'
    answer = await post("slack", body, senders.slack(body))
    assert (answer.text, answer.headers["Content-Type"]) == ("<b>", "text/plain; charset=utf-8")
    assert (await post("github", "{}", senders.github("{}", kind="ping"))).status_code == 200
    answer = await post("standard", "", {"webhook-challenge": "abc"})
    assert answer.headers["webhook-challenge-response"].startswith("v1,")
    assert await sql(served.database_url, "SELECT FROM retoma.events") == []


async def test_secrets_overlap_on_every_server_and_no_repeat_brings_one_back(served, post):
    async def working():
        answers = {it: await post("w", "{}", senders.github("{}", it)) for it in (SECRET, new)}
        return [secret for secret, answer in answers.items() if answer.is_success]

    client, new = await served.connect(await served.server()), secret_for("second")
    await create(client, "w", "github", request_id="c")
    with pytest.raises(InvalidArgument, match="exists already"):
        await create(client, "w", "github", new)
    assert await working() == [SECRET]
    assert (await rotate(client, "w", new, request_id="r")).overlap_until
    assert await working() == [SECRET, new]
    await rotate(client, "w", new, overlap=0)
    assert await working() == [new]
    assert (
        new[6:].encode()
        not in (await client._connection.call("ListWebhooks", Empty())).SerializeToString()
    )
    await rotate(client, "w", secret_for("third"), overlap=0)
    await rotate(client, "w", new, request_id="r")
    await create(client, "w", "github", request_id="c")
    assert await working() == []


async def test_it_needs_no_token_or_known_host_and_only_an_admin_makes_one(cluster, post):
    server = cluster.main = await cluster.server(auth=True)

    async def connect(role):
        secret = await tokens.create(server.engine.store.tokens, role, role, "shop")
        return await cluster.connect(server, token=secret)

    with pytest.raises(PermissionDenied):
        await create(await connect("client"), "placed", "stripe")
    await create(await connect("admin"), "placed", "stripe")
    body, public = body_of("A"), {"Host": "hooks.example.com"}
    assert (await post("placed?namespace=shop", body, senders.stripe(body) | public)).is_success
    assert (await post("%2E%2E/api/v1/runs", "{}", public)).status_code == 403
    [event] = await listed(await connect("viewer"), "placed")
    assert (event.id, event.actor) == ("A", "webhook:placed")


async def test_labels_from_the_body_let_an_erasure_find_a_customers_deliveries(served, post):
    await served.worker(app)
    await create(served.client, "placed", "stripe", labels={"customer": "{who.id}"})
    for body in (body_of("lovelace", who={"id": "c-1"}), body_of("B")):
        assert (await post("placed", body, senders.stripe(body))).is_success
    await settled(served.client, "placed")
    assert await served.client.erase(labels={"customer": "c-1"}) == (1, 1, 0)
    assert await traces(served.database_url, "lovelace") == set()


@pytest.mark.slow
async def test_secrets_and_reasons_are_encrypted_and_survive_a_rotation_of_keys(cluster, post):
    old, new, url = Key(), Key(), cluster.database_url
    await cluster.start(encryption_keys=old.text, engine=Config(lease=3))
    await cluster.stop(await cluster.worker(app))
    await create(cluster.client, "placed", "stripe", request_id="c")
    body = body_of("A", order_id=["x"], audit=1, note="lovelace").replace('"A"', '"evt_hidden"')
    assert (await post("placed", body, senders.stripe(body))).is_success
    before = await settled(cluster.client, "placed")
    for text in (SECRET, "lovelace", "evt_hidden", "whole number"):
        assert await traces(url, text) == set()
    await cluster.stop(cluster.main)
    database = Database(url, cipher=cipher_for([new, old]))
    await database.open()
    await Rotation(database, lambda _: None).run()
    await database.close()
    await cluster.start(encryption_keys=new.text)
    assert (await post("placed", body, senders.stripe(body))).is_success
    assert await settled(cluster.client, "placed") == before


async def test_large_deliveries_wait_for_room_and_hold_up_no_other_call(served, post):
    await create(served.client, "placed", "url")
    intake, path = served.main.api.intake, f"placed/{SECRET}"
    make_room = intake.hold(webhooks.PREFIX, 2**30)
    large = asyncio.ensure_future(post(path, body_of("A", note="x" * 2**20)))
    await until(lambda: webhooks.PREFIX in intake._waiting)
    assert (await post(path, body_of("B"))).status_code == 200
    await served.client.publish("other", "x" * 2**20)
    make_room()
    assert (await large).status_code == 200
