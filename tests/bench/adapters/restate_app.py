"""The benchmark's workflows on Restate, as an ASGI app."""

import time
from datetime import timedelta

import restate

from .. import probe, texts

WORKFLOWS = {}


def workflow(function):
    WORKFLOWS[function.__name__] = service = restate.Workflow(function.__name__)
    return service.main(name="run")(function)


async def add_one(number: int) -> int:
    return number + 1


async def read_clock() -> float:
    return time.time()


def step(ctx, number):
    return ctx.run_typed("add_one", add_one, number=number)


@workflow
async def three_steps(ctx, number: int) -> int:
    for _ in range(3):
        number = await step(ctx, number)
    return number


@workflow
async def many_steps(ctx, steps: int) -> int:
    number = 0
    for _ in range(steps):
        number = await step(ctx, number)
    return number


@workflow
async def approval(ctx, number: int) -> int:
    answer, timeout = ctx.promise("approve").value(), ctx.sleep(timedelta(days=2))
    match await restate.select(answer=answer, timeout=timeout):
        case ["answer", value]:
            return await step(ctx, number + value)
    raise restate.TerminalError("nobody answered")


@WORKFLOWS["approval"].handler()
async def approve(ctx, number: int) -> None:
    await ctx.promise("approve").resolve(number)


@workflow
async def timer(ctx, due: float) -> list[float]:
    seconds = due - await ctx.time()
    if seconds > 0:
        # The SDK adds this to the present moment, not to the time recorded above.
        await ctx.sleep(timedelta(seconds=max(0, due - time.time())))
    return [seconds, await ctx.run_typed("read_clock", read_clock)]


@workflow
async def parent(ctx, leaf: str) -> None:
    await ctx.workflow_call(child, ctx.key(), leaf)


@workflow
async def child(ctx, leaf: str) -> None:
    await ctx.workflow_call(grandchild, ctx.key(), leaf)


@workflow
async def grandchild(ctx, leaf: str) -> None:
    await ctx.run_typed("hang", probe.hang, leaf=leaf)


async def call_model(conversation: list[str]) -> str:
    return texts.reply_to(conversation)


async def fetch(size: int) -> str:
    return texts.text(size)


async def measure(document: str) -> int:
    return len(document)


@workflow
async def agent(ctx, turns: int) -> int:
    conversation = []
    for _ in range(turns):
        conversation.append(
            await ctx.run_typed("call_model", call_model, conversation=conversation)
        )
    return texts.count_right(conversation)


@workflow
async def document(ctx, size: int) -> int:
    return await ctx.run_typed(
        "measure", measure, document=await ctx.run_typed("fetch", fetch, size=size)
    )


app = restate.app(list(WORKFLOWS.values()))
