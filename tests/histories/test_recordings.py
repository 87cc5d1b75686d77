"""What earlier versions stored must open, replay and go on in this one."""

import gzip
import json
import subprocess
import sys

import asyncpg
import pytest

from retoma import Unauthenticated, workflow
from retoma._worker import histories
from retoma._worker.registry import Registry
from retoma_server.engine.config import Config
from retoma_server.store.migrate import migrate
from tests.histories import app
from tests.histories.app import Order, go, note, paid
from tests.histories.recordings import (
    BUILD,
    DUMP,
    ENDINGS,
    HERE,
    HISTORIES,
    RESULTS,
    STATUSES,
    TOKEN,
    recordings,
)
from tests.support.cluster import Cluster
from tests.support.postgres import drop_database, new_database
from tests.support.waiting import until_described

WORKFLOWS = Registry([app]).workflows
WEEK = 7 * 24 * 3600

_SCHEMA = """
    SELECT concat_ws(' ', table_name, column_name, udt_name, is_nullable, collation_name)
    FROM information_schema.columns WHERE table_schema = 'retoma'
    UNION SELECT indexdef FROM pg_indexes WHERE schemaname = 'retoma'
    UNION SELECT concat_ws(' ', proname, proargnames, prosrc)
    FROM pg_proc WHERE pronamespace = 'retoma'::regnamespace
"""


@pytest.fixture(params=recordings(), ids=lambda folder: folder.name)
def recording(request):
    return request.param


@pytest.fixture
async def restored(recording, shared_postgres):
    postgres, _ = shared_postgres
    url = await new_database(postgres)
    connection = await asyncpg.connect(url)
    await connection.execute(gzip.decompress((recording / DUMP).read_bytes()).decode())
    await connection.close()
    yield url
    await drop_database(postgres, url)


def statuses_in(recording):
    return json.loads((recording / STATUSES).read_bytes())


def exported(recording, id):
    return histories.read(recording / HISTORIES / f"{id}.json")


def mismatch(history):
    return histories.mismatch(history, WORKFLOWS[history.start.workflow])


@pytest.mark.slow
def test_the_first_recording_is_kept_and_never_overwritten():
    before = (HERE / "0.1.0" / DUMP).read_bytes()
    command = [sys.executable, "-m", "tests.histories.record", "0.1.0"]
    refused = subprocess.run(command, cwd=HERE.parents[1], capture_output=True, text=True)
    assert refused.returncode == 1
    assert "kept for good" in refused.stderr
    assert (HERE / "0.1.0" / DUMP).read_bytes() == before


async def test_every_history_replays(recording):
    problems = {id: mismatch(exported(recording, id)) for id in statuses_in(recording)}
    assert problems
    assert {id: problem for id, problem in problems.items() if problem} == {}


async def test_replay_notices_other_steps_and_other_random_values(recording, monkeypatch):
    @workflow
    async def two_steps(text: str) -> str:
        return await app.limited(text)

    assert histories.mismatch(exported(recording, "original"), two_steps)
    monkeypatch.setattr(app, "uuid4", lambda: "another")
    assert mismatch(exported(recording, "chance"))


async def test_a_migrated_dump_has_the_schema_of_a_new_database(restored, database_url):
    """This fails when a released migration is edited: add another instead."""
    schemas = []
    for url in (restored, database_url):
        connection = await asyncpg.connect(url)
        await migrate(connection)
        schemas.append({row[0] for row in await connection.fetch(_SCHEMA)})
        await connection.close()
    assert schemas[0] == schemas[1]


async def test_the_dump_opens_and_its_open_runs_go_on(recording, restored):
    statuses = statuses_in(recording)
    await _set_clock(restored, exported(recording, "original").start.at + WEEK)
    async with Cluster(restored) as cluster:
        server = await cluster.server(auth=True, engine=Config(lease=3))
        client = cluster.client = await cluster.connect(server, token=TOKEN)
        with pytest.raises(Unauthenticated):
            await (await cluster.connect(server, token="another")).run("chance").describe()

        assert {run.id async for run in client.runs()} == set(statuses)
        assert [run.id async for run in client.runs(labels={"a": "b"})] == ["activities"]
        for id, status in statuses.items():
            run, records = client.run(id), exported(recording, id).records
            # An open run's deadline may pass at any moment.
            assert (await run.describe()).status in (status, ENDINGS.get(id))
            assert await run.history()
            stored = await histories.fetch(client._connection, id)
            assert stored.records[: len(records)] == records, id
        assert [it.token async for it in client.approvals() if it.token] == ["unanswered"]

        await cluster.worker(app, build=BUILD)
        await cluster.worker(app.two_steps, queue="elsewhere")
        await _give_what_open_runs_wait_for(client)
        if "open-chatting" in statuses:
            await _go_on_chatting(client.run("open-chatting"))
        if "open-spending" in statuses:
            await client.run("open-spending").signal(go, "on")
            assert [it.answer async for it in client.decisions(run_id="asking")] == ["yes"]
        if "open-retried" in statuses:
            await _retry_past_a_signal(client)
        for id in statuses:
            end = await until_described(client.run(id), lambda it: it.status != "running")
            assert (id, end.status) == (id, ENDINGS.get(id, "completed")), end.explanation
            if id in RESULTS:
                assert (id, end.result) == (id, RESULTS[id])
            assert mismatch(await histories.fetch(client._connection, id)) is None

        assert "cleaned up" in [event.payload for event in await client.run("open-tidy").history()]
        for id in ("streaming", "open-streaming"):
            chunks = [chunk.value async for chunk in client.run(id).stream()]
            assert chunks == ["first", "from an activity", "on"]
        assert await (await client.run("original").fork(step=2)).result() == "hello!"

        schedule = client.get_schedule("yearly")
        kept = await schedule.describe()
        assert (kept.cron, kept.timezone, kept.paused) == ("@yearly", "Asia/Tokyo", True)
        assert await (await schedule.trigger()).result() == "yearly!"


async def _set_clock(url, moment):
    """Servers keep the database's time, so what is overdue or expired is the same on any date."""
    connection = await asyncpg.connect(url)
    await migrate(connection)
    offset = moment - await connection.fetchval("SELECT retoma.now()")
    await connection.execute(f"""
        CREATE OR REPLACE FUNCTION retoma.now() RETURNS double precision LANGUAGE sql VOLATILE
        RETURN date_part('epoch', clock_timestamp()) + {offset}
    """)
    await connection.close()


async def _give_what_open_runs_wait_for(client):
    listening = client.run("open-listening")
    assert await listening.query(app.notes_so_far) == ["one"]
    await listening.signal(note, "a repeat, which is dropped", key="first")
    await listening.signal(note, "two")
    for text in ("two", "three"):
        await client.run("open-generations").signal(note, text)
    names = ("chance", "patterns", "listening", "child", "unpatched", "fork", "streaming", "pinned")
    for name in names:
        await client.run(f"open-{name}").signal(go, "on")
    await client.resume("unanswered", "yes")
    await client.publish(paid, Order(id="b", cents=9))
    await client.run("open-tidy").cancel("no longer needed")


async def _retry_past_a_signal(client):
    """The id that it told is restarted, and must not be told again."""
    retried = client.run("open-retried")
    await retried.terminate("to be retried")
    await client.start(app.waiting, id="told", if_ended="restart")
    await retried.retry(step=1)
    await retried.signal(go, "on")
    await retried.result()
    await client.run("told").signal(go, "told once")


async def _go_on_chatting(chat):
    assert await chat.update(app.say, "a repeat", key="answered") == "FIRST"
    await chat.signal(go, "on")
    assert [await chat.reply(key).result() for key in ("running", "queued")] == ["on", "LAST"]
    assert [chunk.value async for chunk in chat.reply("running").stream()] == ["wait"]
