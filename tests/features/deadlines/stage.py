"""Activities that tell the test what happened to them, and workflows that most tests need."""

import asyncio
from contextlib import suppress

import retoma
from retoma import RetomaError, Signal, activity, workflow
from tests.support.waiting import until, until_described

go = Signal("go")

# What activities did, in order; the time that each had left; and the waits that may end.
journal: list[str] = []
budgets: dict[str, float | None] = {}
opened: set[str] = set()


def reset():
    for record in (journal, budgets, opened):
        record.clear()


@activity
async def note(text: str) -> str:
    budgets[text] = retoma.remaining()
    journal.append(text)
    return text


@activity
async def hang(name: str) -> str:
    """Never heartbeats, and ends only when interrupted or when `name` is opened."""
    budgets[name] = retoma.remaining()
    journal.append(f"{name} started")
    try:
        while name not in opened:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
    except asyncio.CancelledError:
        journal.append(f"{name} stopped")
        raise
    journal.append(f"{name} finished")
    return name


@workflow
async def hanging(name: str) -> str:
    return await hang(name)


@workflow
async def tidy(name: str) -> str:
    try:
        return await hang(name)
    finally:
        await note(f"{name} tidied")


@workflow
async def chain(depth: int) -> str:
    if not depth:
        return await hang("leaf")
    return await chain.options(id=f"{retoma.run_info().id}/{depth}")(depth - 1)


@workflow
async def tidy_chain() -> str:
    return await tidy.options(id=f"{retoma.run_info().id}/child")("work")


async def seen(*entries):
    await until(lambda: set(entries) <= set(journal))


async def ended(run):
    """The description of a run once it has closed, which a child may not even have begun to."""

    async def exists():
        with suppress(retoma.RunNotFound):
            return await run.describe()

    await until(exists)
    return await until_described(run, lambda it: it.closed_at)


async def outcome(awaitable):
    try:
        return await awaitable
    except RetomaError as error:
        return error


async def events(run, kind):
    return [event for event in await run.history() if event.kind == kind]


async def with_enough_time(attempt, reached):
    """`attempt(budget)`, with a longer budget if a slow machine used it up before `reached`."""
    for budget in (0.3, 1, 3, 10):
        reset()
        result = await attempt(budget)
        if reached() if callable(reached) else reached in journal:
            return result
    raise AssertionError(f"{reached} was never reached: {journal}, {result!r}")


async def run_out(app, flow, *args, reached):
    """A closed run of `flow` that came to `reached` before its deadline."""

    async def attempt(budget):
        run = await app.client.start(flow, *args, deadline=budget)
        await ended(run)
        return run

    return await with_enough_time(attempt, reached)
