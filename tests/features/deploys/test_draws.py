"""A random value that a run has drawn never changes."""

from retoma import Query, Signal, activity, patched, random, uuid4, workflow
from tests.features.deploys.deploying import why_blocked

go = Signal("go")
reference = Query("reference", str)


@activity
async def book() -> None: ...


def ordering(before=lambda: None, after=lambda: None):
    @workflow(name="order")
    async def order() -> str:
        before()
        drawn = str(uuid4())
        reference.on(lambda: drawn)
        await book()
        await go.receive()
        after()
        return drawn

    return order, book


def draw():
    random().random()


async def drawn(fleet):
    await fleet.deploy(*ordering())
    run = await fleet.waiting("order")
    return run, await run.query(reference)


async def test_an_earlier_draw_blocks_the_run_until_a_rollback(fleet):
    run, first = await drawn(fleet)
    await fleet.deploy(*ordering(before=draw))
    await run.signal(go)
    assert "random() and uuid4()" in await why_blocked(run)
    await fleet.deploy(*ordering())
    assert await run.result() == first


async def test_a_patched_or_a_later_draw_changes_nothing(fleet):
    run, first = await drawn(fleet)
    await fleet.deploy(*ordering(before=lambda: patched("draw") and draw(), after=draw))
    await run.signal(go)
    assert await run.result() == first


async def test_a_fork_does_not_reuse_results_under_other_random_values(fleet):
    run, first = await drawn(fleet)
    await run.signal(go)
    await run.result()
    await fleet.deploy(*ordering(before=draw))
    fork = await run.fork(step=2)
    assert "Fork from step 1" in await why_blocked(fork)
    await fleet.deploy(*ordering())
    assert await fork.result() == first
