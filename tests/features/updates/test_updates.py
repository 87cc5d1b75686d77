"""An update is handled once and in order, and its caller always gets a true reply."""

import asyncio

import pytest

from retoma import (
    AlreadySent,
    DeadlineExceeded,
    InvalidArgument,
    InvalidPayload,
    LimitExceeded,
    ReplyNotFound,
    RunClosed,
    RunNotFound,
    SyncClient,
    UpdateFailed,
    deadline,
)
from retoma.v1.run_service_pb2 import RunRequest
from retoma_server.core.quotas import Limits
from retoma_server.engine.config import Config
from tests.features.updates import app as desk
from tests.features.updates.app import (
    Message,
    ask,
    chat,
    chunks,
    ending,
    log,
    logged,
    opened,
    order,
    queued,
    said,
    send,
)
from tests.support.waiting import until


async def started(cluster, busy="queue", **options):
    await cluster.worker(desk)
    return await cluster.client.start(chat, busy, id="chat", **options)


async def records(run):
    return (await run._connection.call("Describe", RunRequest(id=run.id))).records


async def test_an_update_changes_the_run_and_a_repeated_key_gets_the_same_reply(app):
    run = await started(app)
    assert await run.update(ask, Message(text="a"), key="k") == "A"
    assert await run.update(ask, Message(text="other"), key="k") == "A"
    assert await run.update("ask", {"text": "b"}) == "B"
    assert await run.reply("k").result() == "A"
    await run.signal(order, "end")
    assert await run.result() == ["a", "b"]
    assert await run.update(ask, Message(text="a"), key="k") == "A"
    assert log == ["a began", "b began"]


async def test_a_handler_that_raises_fails_only_its_update(app):
    run = await started(app)
    with pytest.raises(UpdateFailed, match="FatalError: the model refused") as failed:
        await run.update(ask, Message(text="fatal"))
    assert (failed.value.status, failed.value.type) == ("failed", "FatalError")
    assert await run.update(ask, Message(text="a")) == "A"


async def test_a_refused_update_leaves_nothing_in_the_history(app):
    run = await started(app, "refuse")
    await send(run, "slow")
    await logged("slow began")
    before = await records(run)
    with pytest.raises(UpdateFailed, match="still being handled") as busy:
        await run.update(ask, Message(text="a"))
    assert (busy.value.status, await records(run)) == ("refused", before)
    opened.add("slow")
    await run.reply("slow").result()
    before = await records(run)
    for _ in range(2):
        with pytest.raises(UpdateFailed, match="ValueError: be polite") as refused:
            await run.update(ask, Message(text="rude"), key="k")
        assert refused.value.status == "refused"
    with pytest.raises(InvalidPayload, match='"text" is a required field'):
        await run.update("ask", {})
    with pytest.raises(InvalidPayload, match="Did you mean 'ask'"):
        await run.update("aks", {})
    assert await records(run) == before
    assert await run.update(ask, Message(text="b")) == "B"
    assert await run.query(said) == ["slow", "b"]


async def test_queued_updates_wait_in_order_and_outside_the_history(app):
    run = await started(app)
    replies = [await send(run, text) for text in ("slow", "a", "rude", "b")]
    await queued(run, 3)
    described = await run.describe()
    assert [(it.key, it.status) for it in described.updates][:2] == [
        ("slow", "running"),
        ("a", "waiting"),
    ]
    assert [it.kind for it in await run.history()].count("update") == 1
    assert await run.query(said) == ["slow"]
    opened.add("slow")
    assert [await ending(reply) for reply in replies] == ["SLOW", "A", "refused", "B"]
    assert log == ["slow began", "a began", "b began"]


async def test_updates_and_signals_that_no_worker_has_seen_keep_their_order(app):
    run = await app.client.start(chat, "parallel")
    replies = await asyncio.gather(*(send(run, text) for text in "abc"))
    await run.signal(order, "finish")
    await app.worker(desk)
    assert await run.result() == ["a", "b", "c"]
    assert [await reply.result() for reply in replies] == ["A", "B", "C"]


async def test_an_interrupting_update_begins_once_the_earlier_one_has_cleaned_up(app):
    run = await started(app, "interrupt")
    first = await send(run, "slow payment")
    await logged("slow payment began")
    assert await ending(await send(run, "rude")) == "refused"
    assert log == ["slow payment began"]
    second, third = await send(run, "slow b"), await send(run, "c")
    await logged("slow payment cut", "slow undo began")
    assert await run.query(said) == ["slow payment"]
    opened.add("slow undo")
    assert [await ending(it) for it in (first, second, third)] == ["interrupted"] * 2 + ["C"]
    assert await run.query(said) == ["slow payment", "slow b", "c"]


async def test_each_parallel_reply_has_a_stream_of_its_own(app):
    run = await started(app, "parallel")
    slow = await send(run, "slow")
    stream = slow.stream()
    first = await anext(stream)
    assert await chunks((await send(run, "a")).stream()) == ["a:", "done"]
    opened.add("slow")
    assert [first.value, *await chunks(stream)] == ["slow:", "done"]
    await run.update(ask, Message(text="b"))
    assert await chunks(run.reply("slow").stream()) == ["slow:", "done"]
    assert await chunks(run.reply("slow").stream(after=first.offset)) == ["done"]
    assert await chunks(run.reply("slow").stream("other")) == []


async def test_a_runs_stream_can_begin_at_its_end(served):
    run = await started(served)
    await run.update(ask, Message(text="a"))
    reading = asyncio.create_task(chunks(run.stream(after="end")))
    await until(lambda: len(served.main.engine.streams))
    await run.update(ask, Message(text="b"))
    await run.signal(order, "end")
    assert await reading == ["b:", "done"]


async def test_stop_cancels_all_below_the_reply_and_the_chat_goes_on(app):
    run = await started(app)
    reply = await send(run, "spread")
    await logged("slow own began", "slow stray began", "slow child began")
    stream = reply.stream()
    assert {(await anext(stream)).value for _ in range(2)} == {"slow own:", "slow stray:"}
    await reply.cancel()
    with pytest.raises(UpdateFailed, match="it was cancelled") as failed:
        await anext(stream)
    assert failed.value.status == "cancelled"
    await logged("slow own cut", "slow stray cut", "slow child cut")
    assert await run.update(ask, Message(text="a"), key="a") == "A"
    await run.reply("a").cancel()
    assert await run.reply("a").result() == "A"


async def test_a_handler_waits_for_an_approval_which_stop_takes_back(app):
    run = await started(app)

    async def asked():
        return [it.prompt async for it in app.client.approvals() if it.token]

    stopped = await send(run, "approval", key="stopped")
    await until(asked)
    await stopped.cancel()
    assert (await ending(stopped), await asked()) == ("cancelled", [])
    reply = await send(run, "approval")
    await until(asked)
    await app.client.resume("may I")
    assert await reply.result() == "True"


async def test_an_update_that_has_not_begun_is_stopped_or_expires_with_no_worker(app):
    run = await app.client.start(chat)
    stopped, kept = await send(run, "a"), await send(run, "b")
    await stopped.cancel()
    assert await ending(stopped) == "cancelled"
    with pytest.raises(DeadlineExceeded, match="was never handled"):
        await run.update(ask, Message(text="late"), deadline=0.05)
    with pytest.raises(DeadlineExceeded, match="was never handled"):
        await run.update(ask, Message(text="none"), deadline=0)
    await app.worker(desk)
    assert await kept.result() == "B"
    assert await run.query(said) == ["b"]


async def test_the_callers_deadline_bounds_the_handlers_steps(app):
    run = await started(app)
    assert 80 < int(await run.update(ask, Message(text="time"), deadline=100)) <= 100
    async with deadline(200):
        assert 180 < int(await run.update(ask, Message(text="time"))) <= 200


@pytest.mark.parametrize("how", ["end", "cancel", "terminate"])
async def test_nobody_is_left_waiting_when_the_run_ends(app, how):
    run = await started(app)
    running, waiting = await send(run, "slow"), await send(run, "a")
    await queued(run)
    await (run.signal(order, how) if how == "end" else getattr(run, how)())
    with pytest.raises(UpdateFailed, match="was cut off") as cut:
        await running.result()
    with pytest.raises(UpdateFailed, match="was never handled") as unhandled:
        await waiting.result()
    with pytest.raises(UpdateFailed, match="takes no more updates") as late:
        await run.update(ask, Message(text="b"))
    assert {it.value.status for it in (cut, unhandled, late)} == {"run_ended"}
    with pytest.raises(RunClosed):
        await send(run, "c")


async def test_a_cancelled_run_lets_its_handlers_clean_up(app):
    run = await started(app)
    reply = await send(run, "slow payment")
    await logged("slow payment began")
    await run.cancel()
    await logged("slow undo began")
    opened.add("slow undo")
    assert await ending(reply) == "run_ended"
    assert "slow undo cut" not in log


async def test_waiting_updates_and_keys_carry_over_continue_as_new(app):
    run = await started(app)
    replies = [await send(run, "slow"), await send(run, "a")]
    await run.signal(order, "finish and continue")
    replies.append(await send(run, "b"))
    await queued(run, 2)
    opened.add("slow")
    assert [await reply.result() for reply in replies] == ["SLOW", "A", "B"]
    assert [it.payload for it in await run.history() if it.kind == "reply"] == ["A", "B"]
    assert await run.update(ask, Message(text="slow"), key="slow") == "SLOW"
    assert await chunks(run.reply("slow").stream()) == ["slow:", "done"]
    assert await run.query(said) == ["slow", "a", "b"]


async def test_a_handler_that_continue_as_new_cuts_off_tells_its_caller(app):
    run = await started(app)
    cut, carried = await send(run, "slow"), await send(run, "a")
    await run.signal(order, "continue")
    with pytest.raises(UpdateFailed, match="was cut off: run 'chat' continued as new"):
        await cut.result()
    assert await carried.result() == "A"


async def test_a_start_sends_its_update_once_whether_or_not_the_run_exists(app):
    await app.worker(desk)

    async def post(text):
        update = ask, Message(text=text)
        run = await app.client.start(chat, id="chat", update=update, key=text, if_ended="restart")
        return await run.reply(text, ask).result()

    assert [await post(text) for text in "aab"] == ["A", "A", "B"]
    await app.client.run("chat").signal(order, "end")
    assert await app.client.run("chat").result() == ["a", "b"]
    assert [await post(text) for text in "acb"] == ["A", "C", "B"]
    assert log == ["a began", "b began", "c began"]
    with pytest.raises(AlreadySent, match="was used for update 'ask'"):
        await app.client.start(chat, id="chat", update=("tell", 1), key="a", if_ended="restart")


async def test_a_caller_is_told_whether_the_handler_had_begun(served):
    run = await started(served)
    replies = [await send(run, "slow"), await send(run, "a")]
    await logged("slow began")
    await run.terminate()
    errors = await asyncio.gather(*(it.result() for it in replies), return_exceptions=True)
    assert [(it.status, it.began) for it in errors] == [("run_ended", True), ("run_ended", False)]


async def test_bad_calls_are_refused_with_their_reasons(served):
    run, client = await started(served), served.client
    with pytest.raises(InvalidArgument, match="has no key"):
        await client.start(chat, id="other", update=(ask, Message(text="a")))
    with pytest.raises(InvalidPayload, match="required field"):
        await client.start(chat, id="other", update=("ask", {}), key="k")
    with pytest.raises(RunNotFound):
        await send(client.run("other"), "a")
    with pytest.raises(ReplyNotFound, match="'k'"):
        await run.reply("k").result()
    await run.update(ask, Message(text="a"), key="k")
    with pytest.raises(AlreadySent, match="was used for update 'ask'"):
        await run.update("tell", key="k")


async def test_a_run_takes_only_so_many_open_updates(cluster):
    await cluster.start(engine=Config(limits=Limits(open_updates=2)))
    run = await cluster.client.start(chat)
    first, _ = await send(run, "a"), await send(run, "b")
    with pytest.raises(LimitExceeded, match="2 open updates"):
        await send(run, "c")
    await first.cancel()
    await send(run, "c")


async def test_the_blocking_client_has_updates(served):
    await started(served)

    def talk():
        with SyncClient(served.main.address) as client:
            reply = client.run("chat").start_update(ask, Message(text="a"))
            return [chunk.value for chunk in reply.stream()], reply.result()

    assert await asyncio.to_thread(talk) == (["a:", "done"], "A")
