"""Leaves a customer's secret in every place where Retoma stores what users wrote."""

from contextlib import suppress

from retoma import (
    ActivityError,
    Retry,
    Signal,
    Update,
    activity,
    continue_as_new,
    emit,
    set_labels,
    wait_for_event,
    workflow,
)
from tests.support.waiting import until, until_explained, until_status

note = Signal("note", str)
tell = Update("tell", str, str)
later = Update("later", str, str)
paid = Signal("paid", dict)


@activity(retry=Retry(attempts=2, first_delay=0))
async def model(conversation: list[str]) -> str:
    await emit(conversation[0][:40])
    if len(conversation) == 3:
        raise ValueError(f"cannot answer {conversation[0][:40]}")
    return conversation[0]


@activity
async def unserved(secret: str) -> None: ...


@workflow
async def helper(secret: str, waits: bool) -> str:
    if waits:
        await unserved.options(queue="nobody")(secret)
    return secret


@workflow
async def case(secret: str, name: str, is_new: bool = True) -> str:
    if is_new:
        for _ in range(70):  # more records than a deletion takes at once
            await model([secret])
        continue_as_new(secret, name, False)
    set_labels({"customer": name})
    tell.on(lambda text: text)
    conversation = [secret * 2000]
    with suppress(ActivityError):
        while True:
            conversation.append(await model(conversation))
    await helper(secret, False)
    await helper.options(detached=True).start(secret, True)
    await note.hook(f"first-{name}", prompt=secret).receive()
    await wait_for_event(paid, match={"card": secret})
    await wait_for_event(paid, match={"card": secret})
    return await note.hook(f"second-{name}", prompt=secret).receive()


async def open_case(client, name, secret):
    """Return a run that waits for a second event, beside an earlier execution, forks and more."""
    labels = {"customer": name}
    await client.execute(helper, secret, False, id=f"case-{name}")
    run = await client.start(case, secret, name, id=f"case-{name}", if_ended="restart")
    await until_explained(run, "hook")
    await client.resume(f"first-{name}", secret, key=secret)
    await client.publish(paid, {"card": secret, "n": 1}, key=secret, labels=labels)
    await until(lambda: _has_taken_one(run))
    await run.signal(note, secret, key=secret)
    await run.update(tell, secret, key=secret)
    await run.start_update(later, secret, key=f"later {secret}")  # it has no handler, and waits
    child = await anext(client.runs(parent=run.id, status="completed"))
    await until_status(fork := await client.run(child.id).fork(1), "completed")
    await fork.fork(1)
    cancelled = await client.start(asking, name, labels=labels)
    await until_explained(cancelled, "hook")
    await cancelled.cancel(secret)
    await until_status(cancelled, "cancelled")
    await client.schedule(f"monthly-{name}", helper, secret, False, cron="0 0 1 1 *", labels=labels)
    await client.get_schedule(f"monthly-{name}").pause()
    await client.start("unknown", secret, signal=("note", secret), labels=labels)
    return run


@workflow
async def asking(name: str) -> str:
    return await note.hook(f"asking-{name}").receive()


async def close_case(client, run, name, secret):
    """Take the run to its end, with a repeat of each earlier call, and check what it has kept."""
    await client.resume(f"first-{name}", secret, key=secret)
    await run.signal(note, secret, key=secret)
    assert await run.update(tell, "a repeat", key=secret) == secret
    assert await client.publish(paid, {"card": secret, "n": 1}, key=secret) in (0, 1)  # as at first
    assert "event 'paid'" in (await run.describe()).explanation
    assert await client.publish(paid, {"card": secret, "n": 2}) == 1
    await until_explained(run, "hook")
    await client.resume(f"second-{name}", "done")
    assert await run.result() == "done"
    history = await run.history()
    assert sum(event.kind == "signal" for event in history) == 1
    assert await run.step_input(2) == [[secret * 2000] * 2]
    assert {it.value[:10] async for it in run.stream() if not it.reset} == {secret[:10]}
    assert (await client.get_schedule(f"monthly-{name}").describe()).paused
    assert await run.history(execution=1)


async def _has_taken_one(run):
    return sum(event.kind == "wait_event" for event in await run.history()) == 2
