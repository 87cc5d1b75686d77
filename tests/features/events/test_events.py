import asyncio
import json

import asyncpg
import pytest
from pydantic import BaseModel, field_validator

from retoma import InvalidPayload, RunFailed, Signal, wait_for_event, workflow
from retoma_server.engine.services.events import Count
from retoma_server.store.postgres.statements import STATEMENTS
from tests.support.waiting import until, until_explained


class Order(BaseModel):
    id: str
    total: float = 0


class Review(BaseModel):
    order: Order
    verdict: str = "yes"

    @field_validator("verdict")
    @classmethod
    def not_maybe(cls, verdict):
        assert verdict != "maybe", "decide"
        return verdict


reviewed = Signal("reviewed", Review)
go = Signal("go")


def review(order_id, verdict="yes", total=0):
    return Review(order=Order(id=order_id, total=total), verdict=verdict)


@workflow(signals=[go, reviewed])
async def reviews(match: dict[str, str | int], count: int = 1, timeout: float = 3600) -> list[str]:
    await go.receive()
    seen = [await wait_for_event(reviewed, match=match, timeout=timeout) for _ in range(count)]
    return [each.verdict if each else "none" for each in seen]


async def waiting(client, *args):
    run = await client.start(reviews, *args, signal=go)
    await until_explained(run, "event 'reviewed'")
    return run


async def test_an_event_wakes_every_run_whose_match_fits_and_no_other(app):
    await app.worker(reviews)
    matches = [{"order.id": "A"}, {"order.id": "A"}, {"order.id": "A", "order.total": 5}, {}]
    fitting = [await waiting(app.client, match) for match in matches]
    others = [await waiting(app.client, m) for m in ({"order.id": "B"}, {"order.total": "5"})]
    assert await app.client.publish(reviewed, review("A", total=5.0)) == 4
    assert [await run.result() for run in fitting] == [["yes"]] * 4
    for run in others:
        assert "event 'reviewed'" in (await run.describe()).explanation


async def test_a_run_sees_events_since_its_start_in_order_and_each_once(app):
    await app.worker(reviews)
    await app.client.publish(reviewed, review("A", "before the start"))
    await app.client.start("unknown")  # a round trip, since the two times come from two clocks
    run = await app.client.start(reviews, {"order.id": "A"}, 4, 0)
    for verdict in ("first", "second", "second", "third"):
        await app.client.publish(reviewed, review("A", verdict), key=verdict)
    await run.signal(go)
    assert await run.result() == ["first", "second", "third", "none"]


@pytest.mark.slow
async def test_no_event_is_missed_when_it_and_its_wait_commit_together_on_two_servers(served):
    publisher = await served.connect(await served.server())
    await served.worker(reviews)

    async def race(number):
        run = await served.client.start(reviews, {"order.id": str(number)})
        await asyncio.gather(run.signal(go), publish_after(number))
        return await run.result()

    async def publish_after(number):
        for _ in range(number % 5):
            await anext(publisher.runs())  # shifts the two commits against each other
        await publisher.publish(reviewed, review(str(number)))

    assert await asyncio.gather(*map(race, range(100))) == [["yes"]] * 100


@pytest.mark.parametrize("timeout", [3600, 1.5])
@pytest.mark.slow
async def test_an_event_whose_server_failed_before_waking_anybody_still_arrives(served, timeout):
    await served.worker(reviews)
    run = await served.client.start(reviews, {"order.id": "A"}, 1, timeout)
    events = served.main.engine.events
    spread = events.fan_out

    async def fail_once(*args):
        events.fan_out = spread
        return Count(0, is_stored=False)

    events.fan_out = fail_once
    if timeout > 60:
        await run.signal(go)
        await until_explained(run, "event 'reviewed'")
    assert await served.client.publish(reviewed, review("A")) == 0
    await run.signal(go)
    assert await run.result() == ["yes"]


async def test_an_event_after_the_timeout_loses_with_no_worker_up(served):
    worker = await served.worker(reviews)
    run = await served.client.start(reviews, {"order.id": "A"}, 1, 0.3, signal=go)

    async def has_waited():
        return "wait_event" in [event.kind for event in await run.history()]

    async def has_timed_out():
        return not (await run.describe()).pending

    await until(has_waited)
    await served.stop(worker)
    await until(has_timed_out)
    assert await served.client.publish(reviewed, review("A")) == 0
    await served.worker(reviews)
    assert await run.result() == ["none"]


async def test_the_server_checks_the_schema_and_the_worker_the_rest(app):
    worker = await app.worker(reviews)
    run = await waiting(app.client, {"order.id": "A"})
    with pytest.raises(InvalidPayload, match=r"at 'order\.total'"):
        await app.client.publish("reviewed", {"order": {"id": "A", "total": []}})
    with pytest.raises(InvalidPayload, match="more than 1,000 fields"):
        await app.client.publish("wide", {str(number): 0 for number in range(1001)})
    undecided = {"order": {"id": "A"}, "verdict": "maybe"}
    with pytest.raises(InvalidPayload, match="decide"):
        await app.client.publish("reviewed", undecided)
    await app.stop(worker)
    await app.client.publish("reviewed", undecided)
    await app.worker(reviews)
    await app.client.publish(reviewed, review("A", "no"))
    assert await run.result() == ["no"]
    [rejected] = [event for event in await run.history() if event.kind == "rejected"]
    assert "decide" in str(rejected.error)


async def test_events_stay_in_their_namespace(served):
    await served.worker(reviews)
    await waiting(served.client, {})
    stranger = await served.connect(served.main, namespace="other")
    assert await stranger.publish(reviewed, review("A")) == 0


async def test_a_match_on_a_whole_object_is_refused(served):
    @workflow
    async def vague() -> None:
        await wait_for_event(reviewed, match={"order": {"id": "A"}})

    await served.worker(vague)
    with pytest.raises(RunFailed, match=r"as in 'order\.id'"):
        await served.client.execute(vague)


async def test_waits_and_events_are_found_by_index(database_url):
    connection = await asyncpg.connect(database_url)
    await connection.execute(
        """
        INSERT INTO retoma.items (run, step, claim, since, lane, body)
        SELECT int4send(n), 1, 1, n, 'e|t|["id"]|' || left(md5(n::text), 16), ''
        FROM generate_series(1, 20000) n;
        INSERT INTO retoma.events (id, at, namespace, name, terms, body, spread)
        SELECT int4send(n), n, 'default', 'e', ARRAY[n, 0], '', true
        FROM generate_series(1, 20000) n;
        ANALYZE
        """
    )
    for name, args in {
        "event_shapes": ["e|t|"],
        "event_waits": [['e|t|["id"]|0123456789abcdef'], 0, b"", 0, 500],
        "first_event_with_terms": ["default", "e", 0, 1e12, b"run", "e:", "#e:", [19000], [-7]],
    }.items():
        explain = f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {STATEMENTS[name]}"
        plan = json.loads(await connection.fetchval(explain, *args))[0]["Plan"]
        assert plan["Shared Hit Blocks"] + plan["Shared Read Blocks"] < 30, name
    await connection.close()
