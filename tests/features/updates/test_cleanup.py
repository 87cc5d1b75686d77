"""What becomes of a handler's work when it fails, is stopped or runs out of time."""

import asyncio

import pytest

from retoma import (
    DeadlineExceeded,
    RunCancelled,
    Update,
    condition,
    finish_handlers,
    sleep,
    workflow,
)
from retoma.testing import Environment
from tests.features.updates.app import ending, log, model, order

pay = Update("pay", str, str)


@workflow
async def shop() -> None:
    async def sell(text: str) -> str:
        try:
            await sleep("1d" if text == "first" else 0)
        except asyncio.CancelledError:
            await sleep("2h")
            await model("refund")
            raise
        return text

    pay.on(sell, busy="interrupt")
    await order.receive()


@pytest.mark.parametrize("second", ["cancel", "interrupt", "deadline"])
async def test_only_the_first_reason_to_stop_counts_so_an_undo_is_finished(second):
    async with Environment(shop, model) as env:
        run = await env.client.start(shop)
        reply = await run.start_update(pay, "first", deadline="1h")
        await env.advance("30m" if second == "deadline" else "90m")
        await (run.start_update(pay, "next") if second == "interrupt" else reply.cancel())
        if second == "deadline":
            assert await ending(reply) == "cancelled"
        else:
            with pytest.raises(DeadlineExceeded):
                await reply.result()
        assert log == ["refund began"]


@workflow
async def two_legs() -> None:
    async def charge() -> None:
        await sleep("1h")
        await model("charge")

    pay.on(lambda _: asyncio.gather(model("fatal"), charge()))
    await order.receive()


async def test_a_handler_that_fails_leaves_no_work_behind():
    async with Environment(two_legs, model) as env:
        run = await env.client.start(two_legs)
        assert await ending(await run.start_update(pay, "a")) == "failed"
        await env.advance("2h")
        assert log == ["fatal began"]


@workflow
async def payout() -> None:
    await sleep("1d")


@workflow
async def watchful() -> str:
    children = []

    async def begin(_: str) -> None:
        children.append(await payout.start())
        await sleep("1d")

    pay.on(begin)
    await condition(lambda: children)
    try:
        await children[0]
    except RunCancelled as error:
        return str(error)
    return "paid"


async def test_code_that_awaits_a_stopped_handlers_child_is_told_of_its_cancel():
    async with Environment(watchful, payout) as env:
        run = await env.client.start(watchful)
        reply = await run.start_update(pay, "a")
        await env.advance("1m")
        await reply.cancel()
        assert await run.result() == "update 'pay', which began it, has ended"


@workflow
async def closing() -> None:
    async def last(text: str) -> str:
        await sleep("1h")
        await finish_handlers()
        return text

    async def on_order(_: str) -> None:
        await last("")

    pay.on(last, busy="parallel")
    order.on(on_order)
    await sleep("1m")
    await finish_handlers()


async def test_handlers_that_call_finish_handlers_do_not_wait_for_each_other():
    async with Environment(closing) as env:
        run = await env.client.start(closing)
        replies = [await run.start_update(pay, text) for text in "ab"]
        await run.signal(order, "c")
        await env.advance("2h")
        assert (await run.describe()).status == "completed"
        assert [await reply.result() for reply in replies] == ["a", "b"]
