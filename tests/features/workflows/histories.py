"""Reading what a run recorded."""

import asyncpg

from tests.support.waiting import until, until_described


async def events(run, kind):
    return [event for event in await run.history() if event.kind == kind]


async def until_recorded(run, kind, count=1):
    async def recorded():
        found = await events(run, kind)
        return found if len(found) >= count else None

    return await until(recorded)


async def until_pending(run, state, count=1):
    """The pending steps in `state`, once there are `count` of them."""

    def in_state(description):
        return [step for step in description.pending if step.state == state]

    return in_state(await until_described(run, lambda it: len(in_state(it)) >= count))


async def fetch(database_url, query, *args):
    connection = await asyncpg.connect(database_url)
    try:
        return await connection.fetch(query, *args)
    finally:
        await connection.close()


async def until_database_time(database_url, moment):
    """Without a call to any server, which would let what is due happen."""

    async def passed():
        return (await fetch(database_url, "SELECT clock_timestamp() > $1", moment))[0][0]

    await until(passed, pause=0.05)
