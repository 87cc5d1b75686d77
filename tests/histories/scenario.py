"""The runs that a recording is made of. Those named `open-` are left open."""

import asyncio

from retoma import Budget, workflow
from tests.histories import app
from tests.histories.app import SOON, Order, go, note, paid, say
from tests.histories.recordings import BUILD
from tests.support.waiting import until, until_described, until_explained


@workflow(name="patching")
async def before_the_patch() -> list:
    first = await app.echo("old")
    await go.receive()
    return [first, False]


async def ends(run):
    await until_described(run, lambda it: it.status != "running")


async def play(cluster):
    """Everything but what is due `SOON`."""
    client = cluster.client
    older = await cluster.worker(before_the_patch, app.echo)
    await until_explained(await client.start(before_the_patch, id="open-unpatched"), "signal")
    await cluster.stop(older)

    definitions = [each for each in vars(app).values() if hasattr(each, "options")]
    await cluster.worker(*(each for each in definitions if each is not app.far_away), build=BUILD)
    await _ended_runs(client)
    await _open_runs(client)


async def _ended_runs(client):
    start = client.start
    runs = [
        await start(app.activities, Order(id="a", cents=21), id="activities", labels={"a": "b"}),
        await start(app.chance, False, id="chance"),
        await start(app.patterns, False, id="patterns"),
        await start(app.family, id="family"),
        await start(app.failing, id="failing"),
        await start(app.scopes, 0.05, id="scopes"),
        await start(app.tidy, id="timed-out", deadline=0.5),
        await start(app.patching, id="patching", signal=(go, "on")),
        await start(app.streaming, id="streaming", signal=(go, "on")),
        original := await start(app.two_steps, "hello", id="original"),
        listening := await start(app.listening, id="listening"),
        generations := await start(app.generations, 1, [], id="generations"),
        asking := await start(app.asking, "answered", id="asking"),
        expecting := await start(app.expecting, "a", id="expecting"),
        cancelled := await start(app.tidy, id="cancelled"),
        terminated := await start(app.tidy, id="terminated"),
    ]
    for text in ("one", "two"):
        await listening.signal(note, text)
        await generations.signal(note, text)
    await until(lambda: _past_its_timeouts(listening))
    await listening.signal(go, "not this")
    await listening.signal(go, "on")
    await until_explained(asking, "hook")
    await client.resume("answered", "yes")
    await until_explained(expecting, "event")
    await client.publish(paid, Order(id="a", cents=5), key="a")
    await until_explained(cancelled, "timer")
    await cancelled.cancel("no longer needed")
    await terminated.terminate("stuck")
    await original.result()
    runs.append(await original.fork(step=2, id="fork"))
    await asyncio.gather(*map(ends, runs))
    await ends(client.run("family-cancelled"))

    schedule = await client.schedule(
        "yearly", app.two_steps, "yearly", cron="@yearly", timezone="Asia/Tokyo", overlap="allow"
    )
    await schedule.pause()


async def _past_its_timeouts(listening):
    return sum("fired" in event.kind for event in await listening.history()) == 2


async def _open_runs(client):
    start = client.start
    await start(app.two_steps, "unclaimed", id="open-unclaimed", queue="elsewhere")
    await start(app.parent, "open-child", id="open-parent")
    listening = await start(app.listening, id="open-listening")
    await listening.signal(note, "one", key="first")
    generations = await start(app.generations, 2, [], id="open-generations")
    await generations.signal(note, "one")
    for awaited, run in [
        ("signal", await start(app.chance, True, id="open-chance")),
        ("signal", await start(app.patterns, True, id="open-patterns")),
        ("signal", await start(app.streaming, id="open-streaming")),
        ("signal", await start(app.pinned, id="open-pinned")),
        ("signal", await start(app.spending, id="open-spending", budget=Budget(usd=1))),
        ("hook", await start(app.asking, "unanswered", id="open-asking")),
        ("event", await start(app.expecting, "b", id="open-expecting")),
        ("timer", await start(app.tidy, id="open-tidy")),
        ("far_away", await start(app.queued, id="open-queued")),
        ("far_away", await start(app.large, id="open-large")),
        ("attempt 1", await start(app.in_flight, id="open-in-flight")),
        ("child", client.run("open-parent")),
    ]:
        await until_explained(run, awaited)
    await until_explained(await client.run("open-chance").fork(step=2, id="open-fork"), "signal")
    await until_explained(client.run("open-child"), "signal")
    await until(lambda: _past_its_timeouts(listening))
    await until_described(generations, lambda it: it.args == [1, ["one"]])
    await until_explained(generations, "signal")
    chat = await start(app.chatting, id="open-chatting")
    await chat.update(say, "first", key="answered", deadline=3600)
    await chat.start_update(say, "wait", key="running")
    await chat.start_update(say, "last", key="queued")
    await until_explained(chat, "a free handler")
    await start(app.waiting, id="told")
    retried = await start(app.telling, "told", id="open-retried")
    await ends(client.run("told"))
    for _ in range(2):
        await until_explained(retried, "signal 'go'")
        await retried.terminate("to be retried")
        await retried.retry(step=1)
    await until_explained(retried, "signal 'go'")


async def play_what_is_soon_due(client):
    start = client.start
    await start(app.two_steps, "delayed", id="open-delayed", delay=SOON)
    runs = [
        await start(app.tidy, id="open-deadline", deadline=SOON),
        await start(app.scopes, SOON, id="open-scopes"),
        await start(app.napping, id="open-napping"),
    ]
    retrying = await start(app.retrying, id="open-retrying")
    at_a_limit = await start(app.at_a_limit, id="open-at-a-limit")
    for run in runs:
        await until_described(run, lambda it: it.pending)
    await until_explained(retrying, "attempt 2")
    await until_described(at_a_limit, lambda it: any(each.step == 2 for each in it.pending))
