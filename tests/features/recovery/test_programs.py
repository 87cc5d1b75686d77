"""Generated trees of steps, tasks and children fail again and again, and end as if undisturbed."""

import asyncio
from random import Random

import pytest

from retoma import Retry, activity, now, sleep, uuid4, workflow
from tests.features.recovery.app import do, world


@activity(retry=Retry(attempts=1))
async def stamped(name: str, stamp: str) -> str:
    return await do.fn(name)


@workflow
async def program(steps: list[list], style: str) -> list[str]:
    done = []
    for kind, what in steps:
        if kind == "do":
            done.append(await stamped(what, f"{uuid4()} {now()}"))
        elif kind == "sleep":
            await sleep(what)
        elif kind == "child":
            done += await program(what, style)
        else:
            done += [it for part in await _together(what, style) for it in part]
    return done


async def _together(branches, style):
    work = [program.fn(each, style) for each in branches]
    if style == "group":
        async with asyncio.TaskGroup() as group:
            tasks = list(map(group.create_task, work))
        return [task.result() for task in tasks]
    results = await asyncio.gather(*work, return_exceptions=style == "collect")
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results


def generate(dice, names, depth=0):
    steps = []
    for _ in range(dice.randint(1, 3)):
        kind = dice.choice(["do", "do", "sleep", *["child", "fork", "fork"] * (depth < 2)])
        if kind == "do":
            names.append(what := f"n{len(names)}")
        elif kind == "sleep":
            what = dice.randint(1, 3)
        elif kind == "child":
            what = generate(dice, names, depth + 1)
        else:
            what = [generate(dice, names, depth + 1) for _ in range(dice.randint(2, 3))]
        steps.append([kind, what])
    return steps


@pytest.mark.slow
@pytest.mark.parametrize("style", ["gather", "group", "collect"])
@pytest.mark.parametrize("seed", range(20))
async def test_each_step_has_one_key_and_the_result_is_right(env, seed, style):
    dice, names = Random(seed), []
    steps = generate(dice, names)
    world.down.update(name for name in names if dice.random() < 0.3)
    run = await env.client.start(program, steps, style)
    for _ in range(20):
        await env.advance(100)
        if (await run.describe()).status != "failed":
            break
        world.down.difference_update([it for it in sorted(world.down) if dice.random() < 0.5])
        await run.retry()
    assert (await run.describe()).result == [name.upper() for name in names]
    assert [name for name in names if len(world.keys_of(name)) != 1] == []
