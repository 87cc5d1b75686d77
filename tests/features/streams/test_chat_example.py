"""The example chat endpoint, over real HTTP."""

import asyncio
import json
from contextlib import aclosing

import httpx
import pytest
import uvicorn

from examples import chat
from tests.support.waiting import until, until_status


class Model:
    """Says "one two", and "three" once it is let."""

    def __init__(self):
        self.calls = 0
        self.go_on = asyncio.Event()
        self.closed = asyncio.Event()

    async def __call__(self, question):
        self.calls += 1
        try:
            yield "one\n\n"
            yield "two"
            await self.go_on.wait()
            yield "three"
        finally:
            self.closed.set()


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr(chat, "model", model := Model())
    monkeypatch.setattr(chat, "ABANDON_AFTER", "1h")
    return model


@pytest.fixture
async def http(served, monkeypatch):
    monkeypatch.setenv("RETOMA_ADDRESS", served.main.address)
    await served.worker(chat)
    server = uvicorn.Server(uvicorn.Config(chat.app, port=0, log_config=None, ws="none"))
    serving = asyncio.create_task(server.serve())
    await until(lambda: server.started)
    url = f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
    async with httpx.AsyncClient(base_url=url, timeout=None, trust_env=False) as http:
        yield http
    server.should_exit = True
    await serving


async def ask(http):
    return (await http.post("/answers", json={"question": "why?"})).json()["id"]


async def tab(http, run_id, **headers):
    """The tokens, and then how the answer ended."""
    async with http.stream("GET", f"/answers/{run_id}", headers=headers) as response:
        async for line in response.aiter_lines():
            if line.startswith("data: "):
                yield json.loads(line[6:]) if line[6] == '"' else line[6:]


async def test_a_refresh_shows_the_whole_answer_and_asks_the_model_once(http, model):
    run_id = await ask(http)
    async with aclosing(tab(http, run_id)) as before:
        assert await anext(before) == "one\n\n"
    model.go_on.set()

    assert [token async for token in tab(http, run_id)] == ["one\n\n", "two", "three", "done"]
    resumed = tab(http, run_id, **{"Last-Event-ID": "2"})
    assert [token async for token in resumed] == ["three", "done"]
    assert model.calls == 1


async def test_stop_ends_the_models_call_and_keeps_the_text(http, model):
    run_id = await ask(http)
    shown = tab(http, run_id)
    assert [await anext(shown), await anext(shown)] == ["one\n\n", "two"]

    assert (await http.post(f"/answers/{run_id}/stop")).status_code == 200

    assert [token async for token in shown] == ["stopped"]
    await model.closed.wait()
    assert (await http.post("/answers/unknown/stop")).status_code == 404


async def test_closing_the_tab_ends_the_models_call(served, http, model, monkeypatch):
    monkeypatch.setattr(chat, "ABANDON_AFTER", "2s")
    run_id = await ask(http)
    async with aclosing(tab(http, run_id)) as shown:
        assert await anext(shown) == "one\n\n"

    await model.closed.wait()
    description = await until_status(served.client.run(run_id), "cancelled")
    assert "hung up" in description.explanation
