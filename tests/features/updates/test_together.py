"""Updates with deploys, forks, retries, callers who leave and two servers."""

import asyncio

import pytest

from retoma import InvalidPayload, RunCancelled, RunFailed, Update, condition, workflow
from retoma_server.core import updates
from retoma_server.engine.services.queued_updates import QueuedUpdates
from tests.features.updates import app as desk
from tests.features.updates.app import (
    Message,
    ask,
    chat,
    chunks,
    ending,
    log,
    logged,
    model,
    opened,
    order,
    queued,
    said,
    send,
)
from tests.support.waiting import until, until_status


async def test_a_caller_on_another_server_gets_the_stream_and_the_reply(served):
    await served.worker(desk)
    other = await served.server()
    client = await served.connect(other)
    run = await served.client.start(chat)
    await send(run, "slow")
    stream = client.run(run.id).reply("slow").stream()
    assert (await anext(stream)).value == "slow:"
    waiting = asyncio.create_task(client.run(run.id).update(ask, Message(text="a")))
    await queued(run)
    opened.add("slow")
    assert (await chunks(stream), await waiting) == (["done"], "A")


@pytest.mark.slow
async def test_a_caller_waits_through_a_change_of_server_and_worker(cluster):
    first, second = await cluster.server(), await cluster.server()
    cluster.client = await cluster.connect(first, second)
    worker = await cluster.worker(desk)
    run = await cluster.client.start(chat)
    waiting = asyncio.create_task(run.update(ask, Message(text="slow"), key="slow"))
    await logged("slow began")
    behind = await send(run, "a")
    await anext(run.reply("slow").stream())
    await cluster.stop(worker)
    await cluster.stop(first if len(first.engine.replies) else second)
    opened.add("slow")
    await cluster.worker(desk)
    assert (await waiting, await behind.result()) == ("SLOW", "A")
    resets = [chunk.reset async for chunk in run.reply("slow").stream()]
    assert resets == [False, True, False, False]


async def test_a_reader_of_a_reply_keeps_an_attached_run_alive_until_it_leaves(served):
    await served.worker(desk)
    update = ask, Message(text="slow")
    run = await served.client.start(chat, update=update, key="k", abandon_after=3600)
    stream = run.reply("k").stream()
    await anext(stream)
    await until(lambda: served.main.engine.callers.attached)
    await stream.aclose()
    await until(lambda: not served.main.engine.callers.attached)


async def test_a_fork_handles_the_updates_before_its_step_and_has_its_own_replies(app):
    await app.worker(desk)
    run = await app.client.start(chat)
    for text in "abc":
        await run.update(ask, Message(text=text), key=text)
    fork = await run.fork(2)
    assert await fork.update(ask, Message(text="b"), key="b") == "B"
    assert await fork.update(ask, Message(text="d")) == "D"
    assert await fork.reply("a").result() == "A"
    assert await chunks(fork.reply("b").stream()) == ["b:", "done"]
    assert await fork.query(said) == ["a", "b", "d"]
    assert [line[0] for line in log] == list("abcbd")


async def test_a_retry_takes_on_what_was_cut_off_and_nothing_that_was_answered(app):
    await app.worker(desk)
    run = await app.client.start(chat)
    assert await ending(await send(run, "fatal")) == "failed"
    stopped = await send(run, "slow stopped")
    await logged("slow stopped began")
    await stopped.cancel()
    cut, waiting = await send(run, "slow"), await send(run, "a")
    await logged("slow began")
    await run.signal(order, "fail")
    with pytest.raises(RunFailed):
        await run.result()
    assert (await ending(cut), await ending(waiting)) == ("run_ended", "run_ended")
    log.clear()
    opened.update({"fatal", "slow", "slow stopped"})
    await run.retry()
    assert await cut.result() == "SLOW"
    assert await run.update(ask, Message(text="b")) == "B"
    await logged("fatal began")
    assert sorted(it for it in log if "began" in it) == ["b began", "fatal began", "slow began"]
    endings = [await ending(run.reply(key)) for key in ("fatal", "slow stopped", "a")]
    assert endings == ["failed", "cancelled", "run_ended"]
    assert await run.query(said) == ["fatal", "slow stopped", "slow", "b"]


async def test_a_run_that_is_retried_after_its_cancel_takes_its_handler_on(app):
    await app.worker(desk)
    run = await app.client.start(chat)
    reply = await send(run, "slow")
    await logged("slow began")
    await run.cancel()
    with pytest.raises(RunCancelled):
        await run.result()
    opened.add("slow")
    await run.retry(step=1)
    assert await reply.result() == "SLOW"


add = Update("add", int, int)


def counter(*, most=100, handled=True, waits=False, busy="queue", update=add):
    @workflow(name="counter", updates=[update])
    async def counting() -> None:
        total = 0

        async def handle(amount):
            nonlocal total
            total += amount
            if amount == 7:
                await model("slow")
            await condition(lambda: not waits)
            return total

        if handled:
            update.on(handle, busy=busy, validate=lambda amount: amount <= most)
        await condition(lambda: False)

    return counting


async def test_a_deploy_changes_nothing_that_was_accepted(served):
    worker = await served.worker(counter(busy="parallel"), model)
    run = await served.client.start("counter")
    slow = await run.start_update(add, 7)
    assert await run.update(add, 50) == 57
    await served.stop(worker)
    await served.worker(counter(most=10, busy="interrupt"), model)
    assert await ending(await run.start_update(add, 50)) == "refused"
    opened.add("slow")
    assert await slow.result() == 57


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"handled": False}, "no handler for it"),
        ({"waits": True}, "its handler goes on"),
        ({"update": Update("add", list[int], int)}, "cannot read it"),
    ],
)
async def test_code_that_does_not_fit_an_update_blocks_until_a_rollback(served, change, reason):
    worker = await served.worker(counter())
    run = await served.client.start("counter")
    await run.update(add, 1)
    await served.stop(worker)
    reply = await run.start_update(add, 2)
    worker = await served.worker(counter(**change))
    assert reason in (await until_status(run, "blocked")).explanation
    await served.stop(worker)
    await served.worker(counter())
    assert await reply.result() == 3


async def test_a_handler_that_new_code_ends_sooner_still_replies(served):
    worker = await served.worker(counter(waits=True))
    run = await served.client.start("counter")
    first = await run.start_update(add, 1)
    second = await run.start_update(add, 2)
    await queued(run)
    await served.stop(worker)
    await served.worker(counter(), cache_size=0)
    assert await run.update(add, 3) == 6
    assert (await first.result(), await second.result()) == (1, 3)


async def test_an_update_that_old_code_has_no_handler_for_goes_on_after_a_deploy(served):
    old = await served.worker(counter(handled=False))
    run = await served.client.start("counter")
    reply = await run.start_update(add, 1)
    await queued(run)
    await served.worker(counter())
    await served.stop(old)
    assert await reply.result() == 1


@pytest.mark.slow
async def test_an_update_that_a_leaving_worker_queues_with_its_last_report_goes_on(
    served, monkeypatch
):
    old = await served.worker(counter(handled=False))
    run = await served.client.start("counter")
    reply = await run.start_update(add, 1)
    await queued(run)
    engine, reported, late = served.main.engine, [], asyncio.Event()
    consume, commit = updates.consume, engine.store.runs.commit

    async def commit_late(*args, **options):
        if reported:
            await late.wait()
        return await commit(*args, **options)

    monkeypatch.setattr(updates, "consume", lambda *args: reported.append(1) or consume(*args))
    monkeypatch.setattr(engine.store.runs, "commit", commit_late)
    await engine.apply(engine.cache.find("default", run.id).key, updates.OfferQueued())
    await until(lambda: reported)
    await served.worker(counter())
    leaving = asyncio.create_task(served.stop(old))
    await until(lambda: old._info.id not in engine.membership.workers)
    await next(it for it in engine.services if isinstance(it, QueuedUpdates))._offer()
    late.set()
    await leaving
    assert await asyncio.wait_for(reply.result(), 30) == 1


async def test_a_misspelt_name_is_refused_while_two_builds_are_live(served):
    for build in "ab":
        await served.worker(counter(), build=build)
    run = await served.client.start("counter")
    with pytest.raises(InvalidPayload, match="Did you mean 'add'"):
        await run.start_update("ad", 1)


async def test_a_retry_withdraws_what_an_attempt_that_was_cut_off_had_emitted(app):
    await app.worker(desk)
    run = await app.client.start(chat)
    reply = await send(run, "slow")
    await anext(reply.stream())
    await run.signal(order, "fail")
    with pytest.raises(RunFailed):
        await run.result()
    opened.update({"fatal", "slow"})
    await run.retry()
    emitted = [(chunk.value, chunk.source) async for chunk in reply.stream()]
    assert [value for value, _ in emitted] == ["slow:", None, "slow:", "done"]
    assert emitted[0][1] == emitted[1][1]


async def test_stop_reaches_a_handler_while_a_retry_waits_for_a_step_that_runs_again(app):
    await app.worker(desk)
    run = await app.client.start(chat, "parallel")
    reply = await send(run, "slow")
    opened.add("slow too")
    for text in ("slow too", "a"):
        await run.update(ask, Message(text=text))
    await run.terminate()
    opened.clear()
    log.clear()
    await run.retry(step=2)
    await logged("slow began", "slow too began")
    await reply.cancel()
    assert await ending(reply) == "cancelled"
