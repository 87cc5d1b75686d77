"""The refund agent: in each way of waiting, with a model, through grpcurl, and as the demo."""

import asyncio
import importlib
import json
import os
import shlex
import sys

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from retoma import RunFailed, workflow
from retoma.v1.run_service_pb2 import RunRequest
from tests.support.paths import ROOT
from tests.support.processes import run_cli
from tests.support.tools import program
from tests.support.waiting import until_explained

pytestmark = pytest.mark.slow

TICKET = '{"order_id": "A-1042", "message": "Charged twice"}'
PAID = [{"id": "re_1", "order_id": "A-1042", "cents": 4200}]

GRPCURL_START = r"""grpcurl -plaintext -d '{"workflow":"refund_agent","id":"A-1042","args":[{"json":"{\"order_id\":\"A-1042\",\"message\":\"Charged twice\"}"}]}' 127.0.0.1:7466 retoma.v1.RunService/Start"""  # noqa: E501
GRPCURL_SIGNAL = r"""grpcurl -plaintext -d '{"id":"A-1042","name":"approve","payload":{"json":"{\"approved\":true}"}}' 127.0.0.1:7466 retoma.v1.RunService/Signal"""  # noqa: E501
GRPCURL_EXECUTE = r"""grpcurl -plaintext -max-time 25 -d '{"workflow":"chain","args":[{"json":"\"hello\""}]}' 127.0.0.1:7466 retoma.v1.RunService/Execute"""  # noqa: E501


@workflow
async def chain(text: str) -> str:
    return text.upper()


@pytest.fixture
async def ledger(served, monkeypatch):
    """Serves the example, and returns a function that reads the payments service's books."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    for name in [name for name in os.environ if name.startswith("ANTHROPIC_")]:
        monkeypatch.delenv(name)
    agent, payments = map(importlib.import_module, ("refund_agent", "payments"))
    async with TestServer(payments.payments_app()) as server:
        monkeypatch.setenv("PAYMENTS_URL", str(server.make_url("")))
        worker = await served.worker(agent, verify=True)

        async def read():
            async with aiohttp.request("GET", server.make_url("/refunds")) as response:
                return await response.json()

        yield read
        await served.stop(worker)


@pytest.mark.parametrize(
    ("name", "awaited"),
    [
        ("refund_agent", "signal"),
        ("refund_agent_by_hook", "hook"),
        ("refund_agent_by_event", "event"),
    ],
)
async def test_each_dialect_pays_once(retoma, served, ledger, name, awaited):
    await retoma("start", name, TICKET, "--id", "A-1042")
    await until_explained(run := served.client.run("A-1042"), f"{awaited} '")
    assert (await ledger())["calls"] == []
    # Each workflow's docstring is the command that approves it.
    command = getattr(sys.modules["refund_agent"], name).fn.__doc__
    assert (await retoma(*shlex.split(command)[1:])).status == 0
    assert await run.result() == "re_1"
    books = await ledger()
    assert books["refunds"] == PAID
    assert (len(books["calls"]), len(set(books["calls"]))) == (2, 1)
    assert '"approved": true' in (await retoma("show", "A-1042")).out


async def test_a_model_proposes_within_bounds_and_a_bad_key_is_not_retried(
    served, ledger, monkeypatch
):
    asked = []

    async def messages(request):
        asked.append(await request.json())
        if not {"right", "Bearer right"} & set(request.headers.values()):
            error = {"type": "authentication_error", "message": "invalid x-api-key"}
            return web.json_response({"type": "error", "error": error}, status=401)
        text = json.dumps({"amount_cents": 999_999, "reason": "they asked nicely"})
        return web.json_response(
            {"id": "msg_1", "type": "message", "role": "assistant", "model": asked[-1]["model"]}
            | {"content": [{"type": "text", "text": text}], "stop_reason": "end_turn"}
            | {"usage": {"input_tokens": 1, "output_tokens": 1}}
        )

    await asyncio.to_thread(importlib.import_module, "anthropic")  # the server shares this loop
    provider = web.Application()
    provider.router.add_post("/v1/messages", messages)
    async with TestServer(provider) as server:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", str(server.make_url("")))
        monkeypatch.setenv("ANTHROPIC_API_KEY", "wrong")
        with pytest.raises(RunFailed, match="invalid x-api-key"):
            await served.client.execute("refund_agent", json.loads(TICKET))
        assert len(asked) == 1

        monkeypatch.setenv("ANTHROPIC_API_KEY", "right")
        run = await served.client.start("refund_agent", json.loads(TICKET))
        await run.signal("approve", {"approved": False})
        assert await run.result() == "closed"
    plan = next(event.payload for event in await run.history() if event.kind == "result")
    model = asked[1]["model"]
    assert plan == {"amount_cents": 4200, "reason": "they asked nicely", "proposed_by": model}
    assert "Charged twice" in asked[1]["messages"][0]["content"]
    assert (await ledger())["calls"] == []


@pytest.mark.timeout(600)  # the first run downloads grpcurl
async def test_grpcurl_needs_no_sdk(served, ledger):
    path = await asyncio.to_thread(program, "grpcurl")
    await served.worker(chain)

    async def grpcurl(command):
        words = shlex.split(command.replace("127.0.0.1:7466", served.main.address))
        return await run_cli(*words[1:], program=[path])

    started = (await grpcurl(GRPCURL_START)).json
    described = await served.client._connection.call("Describe", RunRequest(id="A-1042"))
    assert started == {"id": "A-1042", "created": True, "execution": described.execution}
    assert (await grpcurl(GRPCURL_SIGNAL)).json == {}
    assert await served.client.run("A-1042").result() == "re_1"
    assert (await ledger())["refunds"] == PAID

    outcome = (await grpcurl(GRPCURL_EXECUTE)).json
    assert (outcome["status"], outcome["result"]) == ("STATUS_COMPLETED", {"json": '"HELLO"'})
    assert (await served.client.run(outcome["id"]).describe()).deadline is not None

    listed = (await grpcurl("grpcurl -plaintext 127.0.0.1:7466 list")).out.split()
    assert {"retoma.v1.RunService", "retoma.v1.WorkerService"} <= set(listed)
    health = await grpcurl("grpcurl -plaintext 127.0.0.1:7466 grpc.health.v1.Health/Check")
    assert health.json == {"status": "SERVING"}


@pytest.mark.timeout(300)
async def test_the_demo_pays_once_through_a_crash():
    done = await run_cli("examples/demo.py", program=[sys.executable])
    assert done.status == 0, done
    assert "Proposed by: a fixed rule, not a model" in done.out
    assert done.out.count("$ kill -9") == 2
    assert "Calls to the payments service: 2. Idempotency keys: 1.\nRefunds paid: 1 " in done.out
    assert "the caller got 504" in done.out
