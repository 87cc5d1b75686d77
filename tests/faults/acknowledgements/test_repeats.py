"""A write that is repeated gets its first reply, whatever happened in between."""

import pytest

from retoma import (
    HookClosed,
    InvalidPayload,
    RunExists,
    Signal,
    Unavailable,
    activity,
    continue_as_new,
    workflow,
)
from retoma.v1.run_service_pb2 import ForkRequest
from retoma_server.cli.connecting import Connect
from tests.support.proxy import LossyTransport
from tests.support.waiting import until_explained

API = "/api/v1"


def code(kind):
    """The same workflow, before and after a deploy that changes its types."""
    note = Signal("note", kind)

    @workflow(name="takes", signals=[note])
    async def takes(value: kind) -> kind:
        return value

    return takes


async def test_a_repeat_after_a_deploy_is_not_refused(served, http):
    worker = await served.worker(code(int))
    start = {"workflow": "takes", "args": [1]}
    writes = [
        ("POST", "/runs", start),
        ("POST", "/runs", {**start, "id": "named"}),
        ("POST", "/execute", start),
        ("POST", "/runs", {**start, "id": "signalled", "signal": "note", "signal_payload": 1}),
        ("POST", "/events/note", 1),
        ("PUT", "/schedules/s", {**start, "cron": "@yearly"}),
    ]

    async def write_all(prefix):
        return [
            await http.request(
                verb, API + path, json=body, headers={"Idempotency-Key": f"{prefix}{number}"}
            )
            for number, (verb, path, body) in enumerate(writes)
        ]

    def replies(responses):
        assert all(it.is_success for it in responses), [it.text for it in responses]
        return [{**it.json(), "created": None} for it in responses]

    first = replies(await write_all("a"))
    await served.stop(worker)
    await served.worker(code(list[str]))
    assert replies(await write_all("a")) == first
    assert [it.status_code for it in await write_all("b")] == [422, 200, 422, 422, 422, 200]
    with pytest.raises(InvalidPayload):
        await served.client.start("takes", 2, id="named")


approve = Signal("approve", str)


@activity
async def one() -> int:
    return 1


@workflow(signals=[approve])
async def rounds(left: int) -> str:
    await one()
    answer = await approve.hook("token").receive()
    if left:
        continue_as_new(left - 1)
    return answer


async def test_an_answer_with_a_key_answers_one_hook_on_any_surface(served, http, retoma):
    await served.worker(rounds, one)
    run = await served.client.start(rounds, 0, id="r")
    await until_explained(run, "token")
    for _ in range(2):
        assert (await served.client.resume("token", "yes", key="k")).id == "r"
    repeat = await http.post(f"{API}/hooks/token", json="yes", headers={"Idempotency-Key": "k"})
    assert repeat.json() == {"run_id": "r"}
    assert (await retoma("resume", "token", '"yes"', "--key", "k", "--json")).json["run_id"] == "r"
    with pytest.raises(HookClosed):
        await served.client.resume("token", "yes", key="other")


async def test_a_repeated_fork_finds_its_run_though_the_source_has_changed(served):
    await served.worker(rounds, one)
    run = await served.client.start(rounds, 1, id="r")
    await until_explained(run, "token")
    call = served.client._connection.call
    requests = [ForkRequest(id="r", step=1, new_id=id, request_id="k") for id in ("", "copy")]
    await served.client.resume("token", "yes")
    await run.terminate()
    ids = [(await call("Fork", request)).id for request in requests]
    with pytest.raises(RunExists, match="the same idempotency keys"):
        await run.fork(1, id="copy", new_keys=True)
    await run.delete()
    assert (await call("Fork", requests[1])).id == "copy"
    await served.client.start(rounds, 5, id="r")
    assert [(await call("Fork", request)).id for request in requests] == ids


async def test_a_repeated_trigger_finds_its_run_though_the_schedule_is_gone(served, http):
    schedule = await served.client.schedule("s", "anything", cron="@yearly")
    trigger = {"url": f"{API}/schedules/s/trigger", "headers": {"Idempotency-Key": "k"}}
    first = (await http.post(**trigger)).json()
    await schedule.delete()
    assert (await http.post(**trigger)).json()["id"] == first["id"]


@pytest.mark.parametrize("lost", ["reply", "commit"])
async def test_commands_report_their_own_effect_after_a_loss(served, retoma, monkeypatch, lost):
    store, connect, losing = served.main.engine.store, Connect.client, []

    def lossy_client(self):
        client = connect(self)
        LossyTransport.around(client).drop_reply(
            method, when=lambda _: lost == "reply" and losing and losing.pop()
        )
        return client

    def lose_acknowledgement(part, name):
        write = getattr(part, name)

        async def unacknowledged(*args):
            result = await write(*args)
            wrote = name != "commit" or any(run.changes for run in args[0])
            if lost == "commit" and wrote and losing and losing.pop():
                raise Unavailable("the connection was cut")
            return result

        monkeypatch.setattr(part, name, unacknowledged)

    monkeypatch.setattr(Connect, "client", lossy_client)
    lose_acknowledgement(store.runs, "commit")
    lose_acknowledgement(store.events, "add")
    lose_acknowledgement(store.retention, "delete")
    for name in ("put", "delete"):
        lose_acknowledgement(store.schedules, name)
    source = await served.client.start("echo", 1, id="source")
    await source.result()
    for method, words, said in [  # noqa: B007
        ("Start", "start unserved --json", '"created": true'),
        ("Start", "start unserved --id r --json", '"created": true'),
        ("Signal", "signal r go --key k", "Sent signal"),
        ("Publish", "publish go --key k", "Published"),
        ("Cancel", "cancel r", "Cancelled run"),
        ("Delete", "delete r", "Deleted run"),
        ("Schedule", "schedule set s unserved --cron @yearly", "0 started"),
        ("TriggerSchedule", "schedule trigger s --json", '"created": true'),
        ("DeleteSchedule", "schedule delete s", "Deleted schedule"),
        ("Fork", "fork source --json", '"created": true'),
    ]:
        losing.append(True)
        done = await retoma(*words.split())
        assert (done.status, losing) == (0, []), (words, done)
        assert said.replace(" ", "") in (done.out + done.err).replace(" ", ""), (words, done)

    assert len([run async for run in served.client.runs()]) == 4
