"""Schedules through the SDK, with time skipped."""

from datetime import timedelta
from zoneinfo import ZoneInfo

import pytest

from retoma import (
    InvalidArgument,
    InvalidPayload,
    PayloadTooLarge,
    RetomaError,
    RunCancelled,
    RunExists,
    ScheduleNotFound,
)
from retoma.testing import Environment
from tests.features.schedules import app
from tests.features.schedules.app import runs_of


@pytest.fixture
async def env():
    """At half past an hour, so that no instant comes by itself."""
    async with Environment(app, patience=0.05) as env:
        await env.advance((1800 - env.now().timestamp()) % 3600)
        yield env


async def test_each_instant_starts_a_run_that_is_named_after_it(env):
    schedule = await env.client.schedule(
        "news", app.report, "rain", cron="0 9 * * *", timezone="Asia/Tokyo", labels={"team": "a"}
    )
    first = (await schedule.describe()).next_at
    assert first.astimezone(ZoneInfo("Asia/Tokyo")).hour == 9
    await env.advance("3 days")

    runs, instants = await runs_of(env.client, "news"), [first + timedelta(n) for n in range(3)]
    assert [run.id for run in runs] == [f"news-{it:%Y-%m-%dT%H:%M:%SZ}" for it in instants]
    assert all(run.created_at >= it for run, it in zip(runs, instants, strict=True))
    assert runs[0].labels == {"team": "a", "schedule": "news"}
    assert await env.client.run(runs[0].id).result() == "report on rain"
    described = await schedule.describe()
    assert (described.started, described.missed, described.last_run_id) == (3, 0, runs[-1].id)


@pytest.mark.parametrize(
    ("overlap", "statuses", "skipped"),
    [
        ("skip", ["completed", "running"], 1),
        ("allow", ["completed", "running", "running"], 0),
        ("replace", ["cancelled", "cancelled", "running"], 0),
    ],
)
async def test_overlap(env, overlap, statuses, skipped):
    schedule = await env.client.schedule("s", app.napping, 6600, cron="@hourly", overlap=overlap)
    await env.advance("3h")
    assert [run.status for run in await runs_of(env.client, "s")] == statuses
    assert (await schedule.describe()).skipped == skipped


async def test_a_deadline_frees_a_schedule_from_a_run_that_never_ends(env):
    await env.client.schedule("s", app.endless, cron="@hourly", deadline="10m")
    await env.advance("2h")
    assert [run.status for run in await runs_of(env.client, "s")] == ["timed_out"] * 2


async def test_a_pause_survives_registering_again_and_is_not_made_up(env):
    schedule = await env.client.schedule("s", app.report, "a", cron="@hourly")
    await schedule.pause()
    await env.client.schedule("s", app.report, "b", cron="0 */1 * * *")
    await env.advance("5h")
    described = await schedule.describe()
    assert (described.paused, described.next_at, described.args) == (True, None, ["b"])
    await schedule.resume()
    await env.advance("1h")
    described = await schedule.describe()
    assert (described.started, described.missed) == (1, 0)


async def test_registering_again_changes_nothing_and_a_new_cron_moves_the_next_time(env):
    schedule = await env.client.schedule("s", app.report, "a", cron="0 * * * *")
    await env.advance("1h")
    before = await schedule.describe()
    await env.client.schedule("s", app.report, "a", cron=" 0\t* * * *\n", timezone=ZoneInfo("UTC"))
    await env.settle()
    assert await schedule.describe() == before
    await env.client.schedule("s", app.report, "a", cron="55 * * * *")
    assert (await schedule.describe()).next_at == before.next_at - timedelta(minutes=5)


async def test_a_trigger_works_while_paused_and_obeys_the_policy(env):
    schedule = await env.client.schedule("s", app.endless, cron="@hourly")
    await schedule.pause()
    first = await schedule.trigger()
    with pytest.raises(RunExists, match="still open"):
        await schedule.trigger()
    await env.client.schedule("s", app.endless, cron="@hourly", overlap="replace")
    second = await schedule.trigger()
    with pytest.raises(RunCancelled, match=f"replaced by its schedule with '{second.id}'"):
        await first.result()


async def test_a_deleted_schedule_stops_and_leaves_its_run(env):
    schedule = await env.client.schedule("s", app.endless, cron="@hourly", overlap="allow")
    await env.advance("1h")
    await schedule.delete()
    await schedule.delete()
    await env.advance("2h")
    assert [run.status for run in await runs_of(env.client, "s")] == ["running"]
    for call in (schedule.describe, schedule.pause, schedule.resume, schedule.trigger):
        with pytest.raises(ScheduleNotFound, match="'s'"):
            await call()


async def test_more_schedules_than_a_page_are_listed_and_fire_together(env):
    names = [f"s{number:03}" for number in range(105)]
    for name in reversed(names):
        await env.client.schedule(name, app.report, name, cron="@hourly")
    await env.advance("1h")
    listed = [(it.id, it.started) async for it in env.client.schedules()]
    assert listed == [(name, 1) for name in names]


@pytest.mark.parametrize(
    ("args", "options", "error", "said"),
    [
        ([7], {}, InvalidPayload, "argument 'topic' of report"),
        ([], {}, InvalidPayload, "cannot take 0 arguments"),
        (["x" * 200_000], {}, PayloadTooLarge, "the input of schedule 's'"),
        (["b"], {"cron": "daily"}, InvalidArgument, "Did you mean '@daily'"),
        (["b"], {"timezone": "Berlin"}, InvalidArgument, "Did you mean 'Europe/Berlin'"),
        (["b"], {"overlap": "queue"}, InvalidArgument, "'skip', 'allow' or 'replace'"),
        (["b"], {"labels": {"schedule": "x"}}, InvalidArgument, "choose another name"),
    ],
)
async def test_a_bad_update_is_refused_and_loses_nothing(env, args, options, error, said):
    schedule = await env.client.schedule("s", app.report, "a", cron="@hourly")
    before = await schedule.describe()
    with pytest.raises(error, match=said):
        await env.client.schedule("s", "report", *args, **{"cron": "@daily", **options})
    assert await schedule.describe() == before


async def test_the_longest_id_leaves_room_for_its_runs(env):
    with pytest.raises(InvalidArgument, match="the limit is 480"):
        await env.client.schedule("s" * 481, app.report, "a", cron="@hourly")
    schedule = await env.client.schedule("s" * 480, app.report, "a", cron="@hourly")
    assert await (await schedule.trigger()).result() == "report on a"


async def test_awaiting_a_result_skips_to_a_firing_that_ends_the_wait(env):
    run = await env.client.start(app.endless)
    await env.client.schedule("s", app.releasing, run.id, cron="@weekly")
    assert await run.result() is None


@pytest.mark.slow
async def test_awaiting_a_stuck_run_fails_though_a_schedule_keeps_coming_due(env):
    await env.client.schedule("s", app.napping, 60, cron="@hourly")
    with pytest.raises(RetomaError, match=r"(?s)Only schedules are due.*never"):
        await env.client.execute(app.endless)
