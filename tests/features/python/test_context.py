"""A function that the workflow hands over sees the workflow's context variables."""

from contextvars import ContextVar

from retoma import Query, Signal, condition, deadline, remaining, step, workflow
from tests.support.waiting import until_explained

tenant = ContextVar("tenant", default="nobody")
go, order = Signal("go"), Signal("order", str)
whose = Query("whose", str)


async def test_handlers_and_queries_see_them(app):
    @workflow
    async def flow() -> list[str]:
        seen = []

        async def handle(_):
            seen.append(await step("read", tenant.get))

        tenant.set("acme")
        order.on(handle)
        go.on(lambda _: seen.append(tenant.get()))
        whose.on(tenant.get)
        await condition(lambda: len(seen) == 2)
        return seen

    await app.worker(flow)
    run = await app.client.start(flow, signal=(order, "a"))
    assert await run.query(whose) == "acme"
    await run.signal(go)
    assert await run.result() == ["acme", "acme"]


async def test_predicates_see_them(app):
    @workflow
    async def flow() -> list[str]:
        seen, told = set(), []
        tenant.set("acme")
        await order.receive(match=lambda _: seen.add(tenant.get()) or True)
        go.on(told.append)
        await condition(lambda: seen.add(tenant.get()) or told)
        return sorted(seen)

    await app.worker(flow)
    run = await app.client.start(flow)
    await until_explained(run, "signal 'order'")
    await run.signal(order, "a")
    await run.signal(go)
    assert await run.result() == ["acme"]


async def test_a_handler_is_free_of_the_deadline_scope_that_it_was_set_in(app):
    @workflow
    async def flow() -> list[float | None]:
        seen = []
        async with deadline(3600):
            go.on(lambda _: seen.append(remaining()))
            await order.receive()
        return seen

    await app.worker(flow)
    run = await app.client.start(flow)
    await until_explained(run, "signal 'order'")
    await run.signal(go)
    await run.signal(order, "a")
    assert await run.result() == [None]
