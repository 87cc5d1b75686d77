"""A payment that timed out may have gone through."""

import pytest

from retoma import RunFailed, now, uuid4, workflow
from tests.features.forks.app import do, pay, world
from tests.support.waiting import until


@workflow
async def checkout(depth: int) -> int:
    if depth:
        return await checkout(depth - 1)
    await do("reserve")
    return await pay.options(timeout=2 if "pay" in world.broken else 60)(str(uuid4()))


@workflow
async def stamped() -> int:
    await do("reserve")
    return await pay(now().isoformat()) + await pay("fee") + await pay("fee")


@pytest.mark.slow
async def test_a_fork_does_not_pay_again_unless_it_is_given_new_keys(served):
    await served.worker(checkout, do, pay)
    world.broken.add("pay")
    sources = [await served.client.start(checkout, depth) for depth in (0, 2)]
    for source in sources:
        with pytest.raises(RunFailed, match=r"(?i)time"):
            await source.result()
    await until(lambda: len(set(world.keys)) == 2)
    world.mend()
    payments = 2
    for source in sources:
        for number in (None, 1):
            fork = await source.fork(number)
            assert await fork.result() == payments
        assert await (await fork.fork(1)).result() == payments
        anew = await source.fork(new_keys=True)
        payments += 1
        assert await anew.result() == payments
        assert await (await anew.fork(1)).result() == payments


async def test_keys_survive_a_time_in_the_input_and_tell_equal_calls_apart(env):
    source = await env.client.start(stamped)
    await source.result()
    await env.advance("1h")
    await (await source.fork(2)).result()
    assert len(set(world.keys)) == 3
    assert world.keys[3:] == world.keys[:3]
