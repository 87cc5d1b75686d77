"""The app whose runs are recorded here. It is frozen: add workflows, and change none.

If a recording no longer fits it, users' runs will not fit their code either. Mend Retoma.
"""

import asyncio
from contextlib import suppress

from pydantic import BaseModel

from retoma import (
    ActivityError,
    BudgetExceeded,
    ChildError,
    Concurrency,
    DeadlineExceeded,
    FatalError,
    Query,
    Rate,
    Retry,
    RetryableError,
    Signal,
    Update,
    Usage,
    activity,
    activity_info,
    condition,
    continue_as_new,
    deadline,
    emit,
    finish_handlers,
    heartbeat,
    now,
    other_run,
    patched,
    random,
    record_usage,
    sleep,
    spent,
    step,
    uuid4,
    wait_for_event,
    workflow,
)

# In seconds: what is pending in the dump and overdue soon after, and what never comes.
SOON = 10
NEVER = 100 * 365 * 24 * 3600


class Order(BaseModel):
    id: str
    cents: int


go = Signal("go", str)
note = Signal("note", str)
paid = Signal("paid", Order)
say = Update("say", str, str)
notes_so_far = Query("notes", list[str])


@activity
async def echo(text: str) -> str:
    return text


@activity
def doubled(order: Order) -> Order:
    return Order(id=order.id, cents=order.cents * 2)


@activity
async def reversed_bytes(data: bytes) -> bytes:
    return data[::-1]


@activity(retry=Retry(first_delay=0.01))
async def flaky(failures: int, pause: float) -> int:
    if activity_info().attempt <= failures:
        raise RetryableError("not yet", retry_after=pause)
    return activity_info().attempt


@activity
async def refuse() -> None:
    raise FatalError("refused", details={"code": 7}) from KeyError("card")


@activity(retry=Retry(first_delay=0.01), timeout=NEVER)
async def hang_once() -> int:
    if activity_info().attempt == 1:
        heartbeat("halfway")
        await asyncio.Event().wait()
    return activity_info().attempt


@activity(queue="elsewhere")
async def far_away(text: str) -> str:
    return text.upper()


@activity(limits=[Concurrency("few", 1), Rate("slow", 100, key=lambda text: text)])
async def limited(text: str) -> str:
    return text


@activity(limits=[Rate("rare", 1, per=SOON)])
async def rationed(text: str) -> str:
    return text


@activity
async def speak() -> None:
    await emit("from an activity")


async def witnessed(value: object) -> str:
    """Records a value, so that a replay which computes another one fails."""
    recorded = await echo(str(value))
    if recorded != str(value):
        raise ValueError(f"{recorded} was recorded, and this replay computed {value}")
    return recorded


async def after(delay: float, text: str) -> str:
    await asyncio.sleep(delay)
    return await echo(text)


@workflow
async def activities(order: Order) -> list:
    results = [
        (await doubled(order)).cents,
        list(await reversed_bytes(b"\x00\xff")),
        await flaky(2, 0.01),
        await echo.options(idempotency_key="fixed")("déjà vu 🙂"),
        await step("inline", lambda: 6 * 7, result=int),
        await asyncio.gather(limited("a"), limited("b")),
    ]
    try:
        await refuse()
    except ActivityError as error:
        results.append([error.type, error.details, error.cause.type])
    return results


@workflow
async def chance(wait: bool) -> str:
    dice = random()
    await witnessed([dice.random(), dice.randrange(10**9), dice.sample(range(99), 3)])
    await witnessed([str(uuid4()), str(uuid4()), now().isoformat()])
    await sleep(0.01)
    await witnessed([random().random(), str(uuid4()), now().isoformat()])
    return await go.receive() if wait else "same"


@workflow
async def patterns(wait: bool) -> list:
    results = [await asyncio.gather(after(0.02, "a"), echo("b"), after(0, "c"))]
    both = await asyncio.gather(refuse(), echo("d"), return_exceptions=True)
    results.append([type(each).__name__ for each in both])

    quick, slow = asyncio.create_task(echo("e")), asyncio.create_task(after(NEVER, "f"))
    done, _ = await asyncio.wait([quick, slow], return_when=asyncio.FIRST_COMPLETED)
    slow.cancel()
    results.append([task.result() for task in done])

    results.append(await asyncio.wait_for(echo("g"), NEVER))
    with suppress(TimeoutError):
        results.append(await asyncio.wait_for(after(NEVER, "late"), 0.01))
    with suppress(TimeoutError):
        async with asyncio.timeout(0.01):
            results.append(await after(NEVER, "late"))

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(echo(text)) for text in "hi"]
    results.append([task.result() for task in tasks])
    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(after(NEVER, "late"))
            group.create_task(refuse())
    except* ActivityError:
        results.append("group failed")

    order = [await one for one in asyncio.as_completed([after(0.02, "j"), echo("k"), echo("l")])]
    await witnessed(order)
    results.append(sorted(order))

    queue, room, lock = asyncio.Queue(1), asyncio.Semaphore(2), asyncio.Lock()

    async def produce(text):
        async with room:
            value = await asyncio.shield(echo(text))
        async with lock:
            await queue.put(value)

    producers = asyncio.gather(*map(produce, "mnop"))
    order = [await queue.get() for _ in "mnop"]
    await producers
    await witnessed(order)
    results.append(sorted(order))
    if wait:
        await go.receive()
    return results


@workflow(signals=[go, note])
async def listening() -> list:
    notes = []
    note.on(notes.append)
    notes_so_far.on(lambda: notes)
    silence = await go.receive(timeout=0.01), await condition(lambda: False, timeout=0.01)
    await condition(lambda: len(notes) >= 2)
    return [*silence, notes, await go.receive(match=lambda text: text != "not this")]


@workflow
async def asking(token: str) -> str:
    return await go.hook(token, prompt="Go on?").receive()


@workflow
async def expecting(order: str) -> int:
    return (await wait_for_event(paid, match={"id": order})).cents


@workflow
async def waiting() -> str:
    return await echo(await go.receive(timeout=NEVER))


@workflow
async def failing() -> None:
    await refuse()


@workflow
async def tidy() -> None:
    try:
        await sleep(NEVER)
    finally:
        await echo("cleaned up")


@workflow
async def family() -> list:
    first = await waiting.options(id="family-first").start()
    await first.signal(go, "by handle")
    second = await waiting.options(id="family-second", detached=True).start()
    await other_run(second.id).signal(go, "by id")
    results = [await first.result(), await second.result()]
    try:
        await failing.options(id="family-failing")()
    except ChildError as error:
        results.append(error.type)
    third = await tidy.options(id="family-cancelled").start()
    await third.cancel()
    return results


@workflow
async def parent(child: str) -> str:
    return f"child said {await waiting.options(id=child)()}"


@workflow
async def scopes(budget: float) -> str:
    async with deadline(NEVER):
        try:
            async with deadline(budget):
                await sleep(NEVER)
        except DeadlineExceeded:
            return await echo("out of time")
    return "slept"


@workflow(name="patching")
async def patching() -> list:
    first = await step("new", lambda: "new") if patched("first") else await echo("old")
    await go.receive()
    return [first, patched("second")]


@workflow
async def generations(left: int, heard: list[str]) -> list[str]:
    heard = [*heard, await note.receive()]
    if left:
        continue_as_new(left - 1, heard)
    return heard


@workflow
async def two_steps(text: str) -> str:
    return await echo(text) + await echo("!")


@workflow
async def streaming() -> str:
    await emit("first")
    await speak()
    await emit(last := await go.receive())
    return last


@workflow(pinned=True)
async def pinned() -> str:
    return await go.receive()


@workflow
async def queued() -> str:
    return await far_away("queued")


@workflow
async def napping() -> str:
    await sleep(SOON)
    return await echo("awake")


@workflow
async def retrying() -> int:
    return await flaky(1, SOON)


@workflow
async def in_flight() -> int:
    return await hang_once()


@workflow
async def at_a_limit() -> str:
    return await rationed("one") + await rationed("two")


@workflow
async def large() -> list[int]:
    """Leaves two inputs pending, the second of which is stored as its difference from the first."""
    text = "é" * 3000
    return [len(each) for each in await asyncio.gather(far_away(text), far_away(f"{text}, more"))]


@workflow(updates=[say])
async def chatting() -> list[str]:
    heard = []

    async def answer(text: str) -> str:
        heard.append(text)
        await emit(text)
        return await echo(await go.receive() if text == "wait" else text.upper())

    say.on(answer)
    await condition(lambda: len(heard) == 3)
    await finish_handlers()
    return heard


@activity(estimate=Usage(usd="0.4"))
async def costly() -> None:
    record_usage(Usage(input_tokens=10, usd="0.4"), model="recorded")


@workflow
async def spending() -> str:
    await costly()
    await go.receive()
    with suppress(BudgetExceeded):
        while True:
            await costly()
    return str(spent().usd)


@workflow
async def telling(other: str) -> str:
    await other_run(other).signal(go, "told")
    return await go.receive()
