"""Large inputs travel and are stored as differences, and every attempt gets them exactly."""

from random import Random

import httpx
import pytest

from retoma import InvalidArgument, RunFailed, Signal, activity, sleep, workflow
from retoma._payloads import splicing
from retoma._payloads.signature import Call
from retoma._replay.digests import GrowingDigest, digest_of
from retoma_server.core.quotas import Limits
from retoma_server.engine.config import Config
from retoma_server.engine.services import retention
from tests.features.deploys.deploying import why_blocked
from tests.features.workflows.histories import fetch
from tests.support.conversations import converse, read_all
from tests.support.waiting import until_explained

go = Signal("go")


def test_any_text_is_rebuilt_from_any_other():
    dice = Random(1)
    for _ in range(500):
        old, new = (bytes(dice.choices(b"ab", k=dice.choice([0, 1, 3, 700]))) for _ in "ab")
        ends = [bytes(dice.choices(b"ab", k=dice.choice([0, 2, 255, 256, 1500]))) for _ in "ab"]
        old, new = (Call([text.join(ends)]) for text in (old, new))
        before = splicing.texts_of(old)
        link = splicing.difference(new, splicing.texts_of(new), 1, before)
        assert splicing.rebuild([link], before)[0].values[0].json.encode() == new[0]
        assert len(link.texts[0].middle) <= len(new[0]) - sum(map(len, ends))


@pytest.mark.parametrize("apart", [False, True], ids=["one worker", "two workers"])
@pytest.mark.slow
async def test_inputs_that_grow_shrink_and_change_arrive_exactly(app, apart):
    for code in [[converse], [read_all]] if apart else [[converse, read_all]]:
        await app.worker(*code)
    assert await app.client.execute(converse, 1, 14, 2) == 0


@activity
async def reply(conversation: list[str]) -> str:
    return Random(len(conversation)).randbytes(2048).hex()


@workflow
async def agent(turns: int, waits: bool = False) -> int:
    conversation = []
    for _ in range(turns):
        conversation.append(await reply(conversation))
    if waits:
        await go.receive()
        await reply(conversation)
    return len(conversation)


async def stored(cluster):
    query = "SELECT octet_length(body) FROM retoma.step_inputs ORDER BY step"
    return [row[0] for row in await fetch(cluster.database_url, query)]


async def test_a_turn_stores_only_what_is_new_even_after_a_replay(app):
    await app.worker(agent, reply)
    run = await app.client.start(agent, 20)
    assert await run.result() == 20
    assert len(sizes := await stored(app)) == 19 and max(sizes) < 4400
    assert await (await run.fork(step=15)).result() == 20


async def test_an_input_is_not_sent_back_to_the_worker_that_made_it(served, monkeypatch):
    monkeypatch.setattr(served.main.engine.store.runs, "input_chain", None)
    await served.worker(agent, reply)
    assert await served.client.execute(agent, 10, deadline=20) == 10


async def test_inputs_go_with_their_run_and_with_their_generation(served):
    await served.worker(converse, read_all)
    run = await served.client.start(converse, 1, 5, 2)
    await run.result()
    histories = "SELECT DISTINCT history FROM retoma.step_inputs"
    assert len(await fetch(served.database_url, histories)) == 2
    await served.main.engine.store.retention.trim_history(float("inf"), 1000)
    assert len(await fetch(served.database_url, histories)) == 1
    await retention.sweep(served.main.engine, 0)
    assert await stored(served) == []


async def test_a_damaged_input_blocks_its_run(served):
    await served.worker(agent)
    acting = await served.worker(reply)
    run = await served.client.start(agent, 4, True)
    await until_explained(run, "signal 'go'")
    await served.stop(acting)
    await fetch(served.database_url, "DELETE FROM retoma.step_inputs WHERE step = 3")
    served.main.engine.step_inputs._latest.clear()
    await run.signal(go)
    await served.worker(reply)
    assert "checksum" in await why_blocked(run)


async def test_the_size_limit_holds_for_the_whole_input(cluster):
    await cluster.start(engine=Config(limits=Limits(payload_bytes=20_000)))
    await cluster.worker(agent, reply)
    with pytest.raises(RunFailed, match=r"argument of reply is 20,\d+ bytes"):
        await cluster.client.execute(agent, 10)


def test_a_growing_digest_is_the_digest_of_the_whole():
    dice, growing, text = Random(2), GrowingDigest(), b""
    for _ in range(300):
        kept = dice.choice([len(text), len(text), dice.randrange(len(text) + 1)])
        text = text[:kept] + dice.randbytes(dice.choice([0, 1, 127, 128, 700]))
        assert growing.of(text) == digest_of(text)


@activity
async def note(texts: list[str], number: int) -> None: ...


LISTS = [["a, b"], ["…" * 50], ["<b>" * 500], ["y" * 9000], ["y" * 9000, "the end"]]


@workflow
async def notes() -> None:
    for number, texts in enumerate(LISTS):
        await note(texts, number)
    await sleep(0.001)


async def test_any_activitys_whole_input_can_be_read_also_in_a_fork(app):
    await app.worker(notes, note)
    source = await app.client.start(notes, id="n")
    await source.result()
    fork = await source.fork(5)
    await fork.result()
    for run in (source, fork):
        found = [await run.step_input(step) for step in range(1, 6)]
        assert found == [[texts, number] for number, texts in enumerate(LISTS)]
    with pytest.raises(InvalidArgument, match="no activity"):
        await source.step_input(6)
    with pytest.raises(InvalidArgument, match="has 6 steps"):
        await source.step_input(7)
    async with httpx.AsyncClient(base_url=app.main.http_url, trust_env=False) as http:
        assert (await http.get("/api/v1/runs/n/steps/5/input")).json()["args"] == [LISTS[4], 4]
        assert (await http.get("/runs/n")).text.count("/runs/n/input?step=") == 4
        assert "the end" in (await http.get("/runs/n/input?step=5")).text
        assert "&lt;b&gt;" * 500 in (await http.get("/runs/n/input?step=3")).text
