"""A turn may be taken before the start or the timer that asks for it is committed."""

import asyncio

import pytest

import retoma
from retoma import HookTaken, Signal, Unavailable, activity, activity_info, workflow
from retoma.v1.history_pb2 import Empty
from retoma_server.engine.config import Config
from tests.support.proxy import LossyTransport
from tests.support.waiting import until, until_explained

go = Signal("go")


@activity
async def add_one(number: int) -> int:
    return number + 1


def watch_commits(server, fail=lambda run: False):
    """The runs' turn counts, commit by commit."""
    store, turns = server.engine.store.runs, []
    commit = store.commit

    async def watched(runs, version):
        if any(map(fail, runs)):
            raise Unavailable("the database cannot be reached")
        turns.extend(run.state.turns for run in runs if run.changes)
        return await commit(runs, version)

    store.commit = watched
    return turns


@pytest.fixture
def unhurried(monkeypatch):
    monkeypatch.setattr("retoma_server.engine.committer._TURN_WAIT", 60)


async def serve(cluster, *sources, **options):
    await cluster.worker(*sources, **options)
    await until(lambda: any(s.usable for s in cluster.main.engine.dispatcher.sessions.values()))


async def test_a_start_and_a_timer_share_a_commit_with_their_turn(served, unhurried):
    @workflow
    async def naps() -> int:
        await retoma.sleep(0.05)
        return await add_one(1)

    await serve(served, naps, add_one)
    commits = watch_commits(served.main)
    assert await served.client.execute(naps) == 2
    assert commits == [1, 2, 3]


@pytest.mark.parametrize("options", [{"id": "known"}, {"deadline": 60}])
async def test_a_run_that_others_can_name_is_stored_before_its_code_runs(served, options):
    @workflow
    async def brief() -> int:
        return 1

    await serve(served, brief)
    commits = watch_commits(served.main)
    assert await served.client.execute(brief, **options) == 1
    assert commits == [0, 1]


async def test_a_run_may_begin_and_end_in_one_commit(app, unhurried):
    @workflow
    async def brief() -> int:
        return 7

    await serve(app, brief)
    assert await app.client.execute(brief) == 7
    [run] = [run async for run in app.client.runs(status="completed")]
    assert await app.client.run(run.id).result() == 7


async def test_the_first_activity_finds_its_run_stored_and_pinned(app, unhurried):
    @activity
    async def look() -> list[str]:
        builds = (await app.client._connection.call("Builds", Empty())).builds
        assert [each.oldest_run for each in builds] == [activity_info().run_id]
        return [each.name for each in builds]

    @workflow(pinned=True)
    async def sticky() -> list[str]:
        return await look.options(retry=retoma.Retry(attempts=1))()

    await serve(app, sticky, look, build="v1")
    assert await app.client.execute(sticky) == ["v1"]


async def test_a_first_turn_hears_that_its_hook_is_taken(app, unhurried):
    @workflow
    async def asks() -> str:
        try:
            await go.hook("the-token").receive()
        except HookTaken:
            return "taken"
        return "answered"

    await serve(app, asks)
    owner = await app.client.start(asks)
    await until(lambda: anext(app.client.approvals(), None))
    assert await app.client.execute(asks) == "taken"
    await app.client.resume("the-token")
    assert await owner.result() == "answered"


async def test_a_run_is_stored_though_its_turn_never_comes(served):
    @workflow
    async def brief() -> int:
        return 1

    client = await served.connect(served.main)
    lossy = LossyTransport.around(client)
    lossy.drop_request("Report", times=10**6)
    await serve(served, brief, client=client)
    result = asyncio.create_task(served.client.execute(brief))
    await until(lambda: anext(served.client.runs(status="running"), None))
    lossy.heal()
    assert await result == 1


async def test_a_timer_whose_commit_fails_fires_once(app, unhurried):
    steps, failures = [], []

    @activity
    async def note() -> None:
        steps.append(activity_info().attempt)

    @workflow
    async def naps() -> None:
        await go.receive()
        await retoma.sleep(0.05)
        await note()

    def fail_once(run):
        return run.state.turns == 3 and not failures and not failures.append(run)

    await serve(app, naps, note)
    run = await app.client.start(naps)
    await until_explained(run, "go")
    watch_commits(app.main, fail_once)
    await run.signal(go)
    await run.result()
    assert len(failures) == 1
    assert steps == [1]
    assert [event.kind for event in await run.history()].count("timer_fired") == 1


async def test_a_timeout_that_went_ahead_loses_to_a_signal_that_its_server_missed(cluster):
    seen = []

    @workflow
    async def asks() -> bool:
        seen.append(answer := await go.receive(timeout="1 hour"))
        return bool(answer)

    async def lose(hint):
        pass

    # So long a lease that no renewal or scan finds the signal first.
    config = Config(lease=600)
    await cluster.start(engine=config)
    await serve(cluster, asks)
    run = await cluster.client.start(asks)
    await until_explained(run, "go")
    engine, other = cluster.main.engine, await cluster.server(engine=config)
    other.engine.store.notify = lose
    await (await cluster.connect(other)).run(run.id).signal(go)

    # The timeout comes on the first server, whose cache has no signal.
    key = engine.cache.find("default", run.id).key
    stale = engine.cache.get(key)
    timer = stale.items[1]
    timer.due = engine.clock.now()
    stale.put(timer)
    engine.timers.wheel.add(key, timer.step, timer.due)

    await until(lambda: seen)
    assert await run.result() is True
    assert seen == [None, True]
