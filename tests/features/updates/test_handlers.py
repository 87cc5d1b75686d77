"""What handlers, validators and queries may do in a workflow's code, on skipped time."""

import asyncio
from contextlib import suppress
from uuid import UUID

import pytest
from pydantic import BaseModel, Field

from retoma import (
    DeadlineExceeded,
    Query,
    QueryFailed,
    Signal,
    Update,
    UpdateFailed,
    condition,
    continue_as_new,
    emit,
    finish_handlers,
    now,
    random,
    run_info,
    sleep,
    uuid4,
    workflow,
)
from retoma._replay.instance import Instance
from retoma._replay.turns import take_turn
from retoma.testing import Environment
from retoma.v1.history_pb2 import KIND_UPDATE, Event, Start
from retoma.v1.worker_service_pb2 import Turn
from tests.features.updates import app as desk
from tests.features.updates.app import Message, ask, chat, chunks, ending, send

withdraw = Update("withdraw", int, int)
approve = Update("approve", bool, None)
close = Signal("close")
slowly = Signal("slowly", int)


async def test_a_handler_may_wait_for_days_and_no_longer_than_its_deadline():
    async with Environment(desk) as env:
        run = await env.client.start(chat)
        reply = await send(run, "approval")
        await env.advance("3d")
        await env.client.resume("may I")
        assert await reply.result() == "True"
        late, behind = await send(run, "approval", key="late", deadline="1d"), await send(run, "a")
        with pytest.raises(DeadlineExceeded, match="was cut off: its deadline ran out"):
            await late.result()
        assert await behind.result() == "A"
        assert [it async for it in env.client.approvals() if it.token] == []


async def test_time_in_the_queue_counts_against_the_deadline():
    async with Environment(desk) as env:
        run = await env.client.start(chat)
        await send(run, "approval")
        with pytest.raises(DeadlineExceeded, match="was never handled"):
            await run.update(ask, Message(text="a"), deadline="1h")
        assert desk.log == []


@workflow
async def account(balance: int) -> int:
    async def pay(amount: int) -> int:
        nonlocal balance
        await sleep("1h")
        balance -= amount
        return balance

    await sleep("1h")
    withdraw.on(pay, validate=lambda amount: amount <= balance)
    await close.receive()
    return balance


async def test_a_validator_sees_what_the_updates_before_it_have_done():
    async with Environment(account) as env:
        run = await env.client.start(account, 100)
        replies = [await run.start_update(withdraw, amount) for amount in (500, 80, 80, 20)]
        assert [await ending(reply) for reply in replies] == ["refused", 20, "refused", 0]
        assert [it.payload for it in await run.history() if it.kind == "update"] == [80, 20]


class Note(BaseModel):
    text: str
    id: UUID = Field(default_factory=uuid4)


note = Update("note", Note, str)


@workflow
async def notes() -> str:
    def validate(given: Note) -> None:
        if given.text == "act":
            random().random()
        if given.text == "no":
            raise ValueError("no")

    note.on(lambda given: 5 if given.text == "number" else str(given.id), validate=validate)
    await close.receive()
    return str(uuid4())


async def test_a_refusal_draws_nothing_and_a_default_is_made_once(app):
    await app.worker(notes)
    run = await app.client.start(notes)
    for text, problem in ("no", "no"), ("act", "may only read"), ("number", "result of update"):
        with pytest.raises(UpdateFailed, match=problem):
            await run.update("note", {"text": text})
    made = await run.update("note", {"text": "a"})
    await run.signal(close)
    assert await run.result() != made


@workflow
async def gated(paid: list[int]) -> list[int]:
    approvals = []

    async def pay(amount: int) -> int:
        await emit("asking")
        await condition(lambda: approvals, prompt="Pay?")
        paid.append(amount)
        return amount

    async def pay_slowly(amount: int) -> None:
        await sleep("1h")
        paid.append(amount)

    withdraw.on(pay)
    approve.on(approvals.append)
    slowly.on(pay_slowly)
    again = await close.receive()
    await finish_handlers()
    await sleep("1m")
    if again:
        continue_as_new(paid)
    return paid


async def test_finish_handlers_waits_for_both_kinds_and_lets_their_answers_through():
    async with Environment(gated) as env:
        run = await env.client.start(gated, [])
        reply = await run.start_update(withdraw, 1)
        await run.signal(slowly, 2)
        await run.signal(close)
        await env.advance("1s")
        assert [it.prompt async for it in env.client.approvals()] == ["Pay?"]
        await run.update(approve, True)
        assert await chunks(reply.stream()) == ["asking"]
        await env.advance("1h 30s")
        # The handlers have finished, and these two would be cut off.
        await run.signal(slowly, 3)
        later = await run.start_update(withdraw, 4)
        await env.advance("2h")
        await run.update(approve, True)
        await run.signal(close, False)
        assert (await later.result(), await run.result()) == (4, [1, 2, 3, 4])


@workflow
async def stubborn() -> None:
    async def pay(amount: int) -> int:
        try:
            await sleep("1d")
        except asyncio.CancelledError:
            await sleep("1h")
        return amount

    withdraw.on(pay, busy="interrupt")
    await close.receive()


async def test_a_handler_that_outlives_its_stop_replies_with_what_it_did():
    async with Environment(stubborn) as env:
        run = await env.client.start(stubborn)
        reply = await run.start_update(withdraw, 1)
        await env.advance("1m")
        await reply.cancel()
        await run.start_update(withdraw, 2)  # a second cancel would cut its cleanup short
        assert await reply.result() == 1


letter = Query("letter", str, argument=int)
year = Query("year", int)


@workflow
async def alphabet() -> None:
    letter.on(lambda place: "abc"[place])
    year.on(lambda: now().year)
    await close.receive()


async def test_a_query_takes_an_argument():
    async with Environment(alphabet) as env:
        run = await env.client.start(alphabet)
        assert (await run.query(letter, 1), await run.query("letter", 2)) == ("b", "c")
        for call, problem in (
            (lambda: run.query(letter), "needs an argument"),
            (lambda: run.query("letter", "x"), "the argument of query 'letter'"),
            (lambda: run.query(year, None), "takes no argument"),
        ):
            with pytest.raises(QueryFailed, match=problem):
                await call()


@workflow
async def untidy() -> None:
    async def pay(amount: int) -> int:
        close.hook("left open")
        slowly.on(emit)
        with suppress(asyncio.CancelledError):
            await sleep("1d")
        return amount

    withdraw.on(pay)
    await condition(lambda: False)


async def test_stop_ends_what_a_handler_began_although_the_handler_returns():
    async with Environment(untidy) as env:
        run = await env.client.start(untidy)
        reply = await run.start_update(withdraw, 1)
        await run.signal(slowly, 5)
        await env.advance("1m")
        await reply.cancel()
        assert (await reply.result(), await chunks(reply.stream())) == (1, [])
        assert [it async for it in env.client.approvals() if it.token] == []


@workflow
async def two_desks() -> None:
    async def serve(_: object) -> int:
        await sleep("1h")
        return run_info().generation

    withdraw.on(serve)
    Update("other").on(serve)
    await close.receive()
    await finish_handlers()
    continue_as_new()


async def test_two_backlogs_do_not_keep_finish_handlers_waiting_in_turns():
    async with Environment(two_desks) as env:
        run, replies = await env.client.start(two_desks), []
        for name in ("withdraw", "other"):
            replies += [await run.start_update(name, 1) for _ in range(3)]
            await env.advance("20m")
        await run.signal(close)
        assert [await reply.result() for reply in replies] == [0, 1, 1, 0, 1, 1]


def test_a_worker_does_not_begin_an_update_whose_deadline_has_passed():
    """The server would refuse the turn, and the replay after that could be too late again."""
    instance = Instance(stubborn, bytes(16), Start(workflow="stubborn", semantics=1))
    late = Event(kind=KIND_UPDATE, name="withdraw", number=1, update=1, until=5)
    late.payload.json = "1"
    take_turn(instance, turn := Turn(), 6, [late])
    instance.close()
    assert [event.reply_status for event in turn.record.events] == [0, 0]


async def is_small(amount):
    return amount < 10


@workflow
async def guarded(waits: bool) -> None:
    check = is_small if waits else lambda amount: amount % 2
    withdraw.on(lambda amount: amount, validate=lambda amount: check(amount))
    await close.receive()


@pytest.mark.parametrize(("waits", "reason"), [(True, "cannot wait"), (False, "returned 0")])
async def test_a_validator_that_gives_no_yes_refuses(waits, reason):
    async with Environment(guarded) as env:
        run = await env.client.start(guarded, waits)
        with pytest.raises(UpdateFailed, match=reason) as caught:
            await run.update(withdraw, 500)
        assert (caught.value.status, caught.value.began) == ("refused", False)
