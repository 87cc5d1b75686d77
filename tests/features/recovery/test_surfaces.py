"""Recovery over HTTP and on the command line, under roles."""

import aiohttp
import pytest

from retoma import PermissionDenied
from tests.features.recovery import app
from tests.features.recovery.app import chain, failed, waiter
from tests.features.security.conftest import guarded  # noqa: F401
from tests.support.processes import run_cli


@pytest.fixture
async def http(served):
    await served.worker(app)
    async with aiohttp.ClientSession(served.main.http_url) as session:

        async def call(verb, path, body=None, status=200, **options):
            async with session.request(verb, f"/api/v1{path}", json=body, **options) as reply:
                assert reply.status == status, await reply.text()
                return await reply.json()

        yield call


async def test_http(served, http):
    one, two = [await failed(served.client, chain, [it], at=it, id=it) for it in "ab"]
    once = {"headers": {"Idempotency-Key": "k"}}
    for _ in range(2):
        assert await http("POST", "/runs/a/retry", {"deadline": "1h"}, **once) == {"retried": True}
        await one.result()
    assert await http("POST", "/runs/a/retry") == {"retried": False}
    assert (await http("GET", "/runs/a/history?execution=1"))["records"][-1]["events"][-1][
        "status"
    ] == "failed"

    asked = {
        "action": "retry",
        "statuses": ["failed"],
        "created_after": "2020-01-01",
        "rate": 5,
        "draft": True,
    }
    draft = await http("POST", "/bulks", asked, **once)
    assert (draft["phase"], draft["total"]) == ("draft", 1)
    assert (await http("POST", "/bulks", asked, **once))["id"] == draft["id"]
    await http("POST", "/bulks", asked | {"action": "delete"}, 409, **once)
    await http("POST", "/bulks", asked | {"statuses": "failed"}, 400)
    await http("POST", f"/bulks/{draft['id']}/confirm")
    await served.client.get_bulk(draft["id"]).result()
    assert await two.result() == ["B"]
    assert [it["done"] for it in (await http("GET", "/bulks"))["bulks"]] == [1]

    start = {
        "workflow": "chain",
        "args": [["c"]],
        "id": "a",
        "if_ended": "restart",
        "labels": {"c": "1"},
    }
    await http("POST", "/runs", start, 201, **once)
    await one.result()
    await http("POST", "/runs", start, 200, **once)
    await http("POST", "/events/paid?label=c=1", 7)
    assert await http("POST", "/erase", {"labels": {"c": "1"}}) == {
        "runs": 2,
        "events": 1,
        "schedules": 0,
    }
    await http("DELETE", "/runs/b?tree=true")


@pytest.mark.slow
async def test_the_command_line(served):
    async def cli(*words, status=0, env=None, **options):
        done = await run_cli(
            *words, env={"RETOMA_ADDRESS": served.main.address} | (env or {}), **options
        )
        assert done.status == status, done.out + done.err
        return done.out + done.err

    await served.worker(app)
    runs = [
        await failed(served.client, chain, [it], at=it, id=it, labels={"c": "1"}) for it in "abc"
    ]
    assert "goes on" in await cli("retry", "a")
    assert "and not both" in await cli("retry", "a", "--status", "failed", status=1)
    assert "or filters" in await cli("delete", status=1, env={"RETOMA_STATUS": "failed"})
    bulk = "retry", "--status", "failed", "--since", "1h"
    assert "add --yes" in await cli(*bulk, status=1, env={"RETOMA_YES": "1"})
    assert "Nothing was changed" in await cli(*bulk, stdin="n\n", status=1)
    said = await cli(*bulk, stdin="Y\r\n")
    assert "2 runs match" in said
    assert "2 of 2 runs retried" in said
    assert [await run.result() for run in runs] == [["A"], ["B"], ["C"]]
    assert "a is down" in await cli("show", "a", "--execution", "1")
    assert "retried chain" in await cli("show", "a")
    assert (await cli("bulk", "list")).count("stopped") == 2
    restart = "start", "waiter", "--id", "a", "--if-ended", "restart", "--wait"
    assert '"hi"' in await cli(
        *restart, "--signal", "approve", "--signal-payload", '"hi"', "--key", "k"
    )
    assert "Erased 3 runs" in await cli("erase", "--label", "c=1", "--yes")


async def test_roles_and_who_asked(guarded):  # noqa: F811
    client, viewer, admin = [await guarded.client(it) for it in ("client", "viewer", "admin")]
    run = await client.start(waiter, labels={"c": "1"})
    deletion = await admin.bulk("delete", workflow=waiter, draft=True)
    for refused in (
        viewer.run(run.id).retry(),
        viewer.bulk("cancel", workflow=waiter),
        client.bulk("delete", workflow=waiter),
        client.get_bulk(deletion.id).confirm(),
        client.erase(labels={"c": "1"}),
    ):
        with pytest.raises(PermissionDenied):
            await refused
    await (await client.bulk("terminate", workflow=waiter)).result()
    assert "by client" in (await run.describe()).reason
    await admin.get_bulk(deletion.id).stop()
    listed = [(it.action, it.actor, it.stopped_by) async for it in viewer.bulks()]
    assert listed == [("terminate", "client", None), ("delete", "admin", "admin")]
    stranger = await guarded.client("admin", namespace="other")
    assert [it async for it in stranger.bulks()] == []
