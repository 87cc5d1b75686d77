"""Who may read a reply in the AI SDK's format, and what it gives away."""

import json
from contextlib import aclosing

import httpx
import pytest

from retoma import ReplyNotFound
from retoma._client import ui_stream
from tests.support.asgi import serving
from tests.support.waiting import until
from tests.surfaces.browsers import desk, recipe
from tests.surfaces.web.conftest import TOKENS, guarded_shop  # noqa: F401


def events_in(body):
    *events, last = [line[6:] for line in body.splitlines() if line.startswith("data: ")]
    assert last == "[DONE]"
    return [json.loads(event) for event in events]


def bearer(name):
    return {"Authorization": f"Bearer {TOKENS[name]}"}


@pytest.mark.usefixtures("guarded_shop")
async def test_a_reader_gets_the_reply_and_nothing_internal(cluster, http, monkeypatch):
    await cluster.worker(desk)
    run = await cluster.client.start(desk.chat, [], id="chat")
    endings = {
        "quiet": {"type": "finish", "finishReason": "stop"},
        "crash": {"type": "error", "errorText": "The reply failed."},
        "rude": {"type": "error", "errorText": "The message was refused."},
    }
    for key, ending in endings.items():
        reply = await run.start_update(desk.ask, key, key=key)
        response = await http.get(f"/api/v1/runs/chat/replies/{key}/ui", headers=bearer("vera"))
        assert response.headers["x-vercel-ai-ui-message-stream"] == "v1"
        for body in (response.text, "".join([text async for text in reply.ui_stream()])):
            assert events_in(body)[-1] == ending
            assert not [word for word in ("hunter2", "Traceback", "Error", "#") if word in body]

    path = "/api/v1/runs/chat/replies/quiet/ui"
    assert (await http.get(path)).status_code == 401
    assert (await http.get(path, headers=bearer("ana"))).status_code == 403
    missing = await http.get("/api/v1/runs/chat/replies/other/ui", headers=bearer("vera"))
    assert (missing.status_code, missing.json()["error"]["type"]) == (404, "ReplyNotFound")
    sent = []
    with pytest.raises(ReplyNotFound):
        async for text in run.reply("other").ui_stream():
            sent.append(text)
    assert events_in("".join(sent))[-1] == {"type": "error", "errorText": "There is no such reply."}

    monkeypatch.setattr(ui_stream, "KEEP_ALIVE_SECONDS", 0.01)
    reply = await run.start_update(desk.ask, "slow")
    async with aclosing(reply.ui_stream()) as texts:
        while await anext(texts) != ":\n\n":
            pass
        await reply.cancel()
        assert events_in("".join([text async for text in texts]))[-1] == {"type": "abort"}


@pytest.mark.usefixtures("guarded_shop")
async def test_the_app_in_the_docs_keeps_each_chat_to_its_user(cluster, monkeypatch):
    monkeypatch.setenv("RETOMA_ADDRESS", cluster.main.address)
    monkeypatch.setenv("RETOMA_TOKEN", TOKENS["root"])
    await cluster.worker(desk)
    ana, ben = {"User": "ana"}, {"User": "ben"}
    message = {"key": "m1", "text": "refund"}
    async with (
        serving(recipe.backend()) as url,
        httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as http,
        http.stream("POST", "/chats/1", json=message, headers=ana) as hers,
    ):
        token = (await until(lambda: anext(cluster.client.approvals(), None))).token
        requests = [
            ("GET", "/chats/1/replies/m1", None),
            ("POST", "/chats/1/stop", {"key": "m1"}),
            ("POST", "/chats/1/approve", {"token": token, "approved": False}),
        ]
        for verb, path, body in requests:
            assert (await http.request(verb, path, json=body)).status_code == 401
            assert (await http.request(verb, path, json=body, headers=ben)).status_code == 404
        # With the same ids, he has a chat and a reply of his own.
        his = await http.post("/chats/1", json=message | {"text": "quiet"}, headers=ben)
        assert "only returned" in his.text and token not in his.text
        statuses = [
            (await http.request(verb, path, json=body, headers=ben)).status_code
            for verb, path, body in requests
        ]
        assert statuses == [200, 200, 404]

        await http.post("/chats/1/approve", json={"token": token, "approved": True}, headers=ana)
        body = (await hers.aread()).decode()
    assert events_in(body)[-1]["type"] == "finish" and desk.paid == [42]
    assert TOKENS["root"] not in body + str(hers.headers)


@pytest.mark.usefixtures("guarded_shop")
async def test_the_app_in_the_docs_refuses_bad_input_and_hooks_for_staff(cluster, monkeypatch):
    monkeypatch.setenv("RETOMA_ADDRESS", cluster.main.address)
    monkeypatch.setenv("RETOMA_TOKEN", TOKENS["root"])
    await cluster.worker(desk)
    headers = {"User": "ben", "Content-Type": "application/json"}
    async with (
        serving(recipe.backend()) as url,
        httpx.AsyncClient(base_url=url, headers=headers, trust_env=False, timeout=60) as http,
    ):
        for key, text in (("k" * 600, "hi"), ("m1", "half of a pair: \ud83d")):
            body = json.dumps({"key": key, "text": text})
            assert (await http.post("/chats/1", content=body)).status_code == 422

        async with http.stream("POST", "/chats/1", json={"key": "m1", "text": "for staff"}) as his:
            asking = await anext(it async for it in his.aiter_lines() if "approvalId" in it)
        token = json.loads(asking.removeprefix("data: "))["approvalId"]
        answer = await http.post("/chats/1/approve", json={"token": token, "approved": True})
    assert answer.status_code == 404 and not desk.paid
