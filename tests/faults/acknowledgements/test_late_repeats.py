"""A repeat that comes late, or through another server, undoes nothing that happened since."""

import asyncio

import httpx
import pytest

from retoma import Signal, workflow
from tests.support.proxy import LossyTransport
from tests.support.waiting import until_explained

YEARLY = {"workflow": "unserved", "cron": "@yearly"}


@pytest.fixture
async def twice(served):
    """Makes a keyed call, and returns a function that repeats it through a second server."""
    other = await served.server()
    async with httpx.AsyncClient(trust_env=False, headers={"Idempotency-Key": "k"}) as http:

        async def first(verb, path, body=None):
            reply = await http.request(verb, f"{served.main.http_url}/api/v1{path}", json=body)
            assert reply.is_success, reply.text

            async def repeat():
                again = await http.request(verb, f"{other.http_url}/api/v1{path}", json=body)
                assert again.is_success, again.text
                # Only `created` tells a repeat that it is one.
                assert again.json() | {"created": 0} == reply.json() | {"created": 0}

            return repeat

        yield first


note = Signal("note", int)
answer = Signal("answer", int)


@workflow(signals=[note])
async def gathers() -> list[int | None]:
    seen = [await answer.hook("token").receive() for _ in range(2)]
    return seen + [await note.receive() for _ in range(2)]


async def test_starts_and_messages_have_one_effect_through_a_second_server(served, twice):
    await served.worker(gathers)
    repeats = [await twice("POST", "/runs", {"workflow": "gathers", "id": "r"})]
    run = served.client.run("r")
    await until_explained(run, "token")
    await served.client.schedule("s", "unserved", cron="@yearly")
    for path, body in [
        ("/runs", {"workflow": "unserved"}),
        ("/execute", {"workflow": "unserved-too", "deadline": 0}),
        ("/runs/r/signals/note", 3),
        ("/hooks/token", 1),
        ("/events/news", 1),
        ("/schedules/s/trigger", None),
    ]:
        repeats.append(await twice("POST", path, body))
    await until_explained(run, "token")
    for repeat in repeats:
        await repeat()
    await served.client.resume("token", 2)
    await run.signal(note, 4)
    assert await run.result() == [1, 2, 3, 4]

    repeats.append(await twice("POST", "/runs/r/fork"))
    for repeat in repeats:
        await repeat()
    assert len([it async for it in served.client.runs()]) == 5


@pytest.mark.parametrize("verb", ["cancel", "terminate"])
async def test_a_repeat_spares_a_new_run_with_the_same_id(served, twice, verb):
    await served.client.start("unserved", id="r")
    stop, delete = await twice("POST", f"/runs/r/{verb}"), await twice("DELETE", "/runs/r")
    await stop()
    await delete()
    run = await served.client.start("unserved", id="r")
    await stop()
    assert (await run.describe()).status == "running"
    await run.cancel()
    await delete()
    assert (await run.describe()).status == "cancelled"


async def test_a_repeat_undoes_no_later_change_to_a_schedule(served, twice):
    define = await twice("PUT", "/schedules/s", YEARLY)
    schedule = await served.client.schedule("s", "unserved", cron="@monthly")
    await define()
    assert (await schedule.describe()).cron == "@monthly"

    pause = await twice("POST", "/schedules/s/pause")
    resume = await twice("POST", "/schedules/s/resume")
    await pause()
    assert not (await schedule.describe()).paused
    await schedule.pause()
    await resume()
    assert (await schedule.describe()).paused

    delete = await twice("DELETE", "/schedules/s")
    await define()
    assert [it async for it in served.client.schedules()] == []
    await served.client.schedule("s", "unserved", cron="@daily")
    await delete()
    assert (await schedule.describe()).cron == "@daily"


async def test_a_key_that_comes_again_with_other_values_is_refused(served, http):
    async def put(id, **changes):
        path, key = f"/api/v1/schedules/{id}", {"Idempotency-Key": "k"}
        return await http.put(path, json=YEARLY | changes, headers=key)

    assert len({it.text for it in await asyncio.gather(*(put("s") for _ in range(5)))}) == 1
    refused = await put("s", cron="@daily")
    assert (refused.status_code, refused.json()["error"]["type"]) == (409, "AlreadySent")
    assert (await served.client.get_schedule("s").describe()).cron == "@yearly"
    assert (await put("another", cron="@daily")).json()["schedule"]["cron"] == "@daily"


async def test_a_refusal_does_not_use_up_its_key(served, http):
    cancel = {"url": "/api/v1/runs/r/cancel", "headers": {"Idempotency-Key": "k"}}
    assert (await http.post(**cancel)).status_code == 404
    run = await served.client.start("unserved", id="r")
    assert (await http.post(**cancel)).status_code == 200
    assert (await run.describe()).status == "cancelled"


@pytest.mark.parametrize("method", ["Cancel", "Schedule", "PauseSchedule", "DeleteSchedule"])
async def test_the_sdks_own_retry_undoes_nothing(served, method):
    direct, client = served.client, await served.connect(served.main)
    run = await direct.start("unserved", id="r")
    schedule = await direct.schedule("s", "unserved", cron="@daily")
    LossyTransport.around(client).drop_reply(method)
    repeat = client._connection.repeat

    async def others_act_before_the_retry(attempt, **options):
        tries = []

        async def later_attempt():
            if tries:
                await run.terminate()
                await run.delete()
                await direct.start("unserved", id="r")
                await (await direct.schedule("s", "unserved", cron="@monthly")).resume()
            tries.append(True)
            return await attempt()

        return await repeat(later_attempt, **options)

    client._connection.repeat = others_act_before_the_retry
    await {
        "Cancel": client.run("r").cancel,
        "Schedule": lambda: client.schedule("s", "unserved", cron="@yearly"),
        "PauseSchedule": client.get_schedule("s").pause,
        "DeleteSchedule": client.get_schedule("s").delete,
    }[method]()
    described = await schedule.describe()
    assert (described.cron, described.paused) == ("@monthly", False)
    assert (await run.describe()).status == "running"
