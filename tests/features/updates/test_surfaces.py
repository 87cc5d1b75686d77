"""Updates over HTTP and plain gRPC, on the command line and in the console's timeline."""

import json

import grpc
import pytest

from retoma.v1.history_pb2 import Payload
from retoma.v1.run_service_pb2 import HistoryRequest, UpdateRequest
from retoma.v1.run_service_pb2_grpc import RunServiceStub
from retoma_server.views.timeline import Timeline
from tests.features.updates import app as desk
from tests.features.updates.app import Message, ask, chat, ending, logged, send
from tests.features.updates.test_handlers import alphabet


@pytest.fixture
async def run(served):
    await served.worker(desk, alphabet)
    return await served.client.start(chat, id="a/chat")


RUN = "/api/v1/runs/a%2Fchat"


async def test_an_update_and_its_reply_over_http(served, run, http):
    async def post(text, **options):
        return await http.post(f"{RUN}/updates/ask", json={"text": text}, **options)

    reply = {"id": "a/chat", "key": "k/1", "name": "ask", "status": "completed", "result": "A"}
    reply["began"] = True
    assert (await post("a", headers={"Idempotency-Key": "k/1"})).json() == reply
    assert (await post("b", params={"key": "k/1"})).json() == reply
    assert (await post("b", headers={"Idempotency-Key": "k/1"})).status_code == 409
    assert (await http.get(f"{RUN}/replies/k%2F1")).json() == reply
    assert (await http.get(f"{RUN}/replies/other")).status_code == 404
    assert (await post("a", params={"dedline": 1})).status_code == 400
    assert (await post("rude")).json()["status"] == "refused"
    timed = await post("time", headers={"Retoma-Budget-Ms": "100000"})
    assert 80 < int(timed.json()["result"]) <= 100

    path, headers = f"{RUN}/replies/k%2F1/streams/default", {"Last-Event-ID": "1"}
    lines = (await http.get(path, headers=headers)).text.splitlines()
    data = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data")]
    assert [data[0]["value"], *data[1:]] == ["done", reply]

    key = (await http.post(f"{RUN}/start-update/ask", json={"text": "slow"})).json()["key"]
    await logged("slow began")
    assert [it["key"] for it in (await http.get(RUN)).json()["updates"]] == [key]
    await http.post(f"{RUN}/replies/{key}/cancel")
    assert (await http.get(f"{RUN}/replies/{key}")).json()["status"] == "cancelled"

    await served.client.start(alphabet, id="abc")
    asked = await http.get("/api/v1/runs/abc/queries/letter", params={"argument": "2"})
    assert asked.json() == {"result": "c"}


async def test_a_grpc_deadline_bounds_the_handler(served, run):
    request = UpdateRequest(id=run.id, name="ask", payload=Payload(json='{"text": "time"}'))
    async with grpc.aio.insecure_channel(served.main.address) as channel:
        reply = await RunServiceStub(channel).Update(request, timeout=100)
    assert 80 < int(json.loads(reply.result.json)) <= 100


@pytest.mark.slow
async def test_the_command_line_sends_an_update(served, run, retoma):
    done = await retoma("update", run.id, "ask", '{"text": "a"}', "--key", "k")
    assert (done.status, json.loads(done.out)) == (0, "A")
    failed = await retoma("update", run.id, "ask", '{"text": "fatal"}')
    assert (failed.status, "the model refused" in failed.err) == (1, True)
    assert "update ask" in (await retoma("show", run.id)).out
    await served.client.start(alphabet, id="abc")
    assert json.loads((await retoma("query", "abc", "letter", "1")).out) == "b"


async def test_the_timeline_has_a_row_for_each_update_that_began(run, http):
    await run.update(ask, Message(text="<b>"), key="first")
    assert [await ending(await send(run, it)) for it in ("rude", "fatal")] == ["refused", "failed"]
    await send(run, "slow")
    await logged("slow began")
    page = await run._connection.call("History", HistoryRequest(id=run.id))
    rows = [(it.key, it.state, it.outcome) for it in Timeline(page.records).rows if it.key]
    assert rows == [
        ("first", "completed", '"<B>"'),
        ("fatal", "failed", "FatalError: the model refused"),
        ("slow", "open", ""),
    ]
    html = (await http.get("/runs/a%2Fchat")).text
    assert ("key first" in html, "&lt;B&gt;" in html, "<B>" in html) == (True, True, False)
