"""Updates to a chat, on Retoma alone."""

import asyncio
import statistics

from ..measuring import Stopwatch, repeat, verify, workload
from .compared import spread

_YOUNG = 10
_SAMPLES = 100


async def _start(trial):
    from ..adapters import retoma_app

    return await trial.adapter.client.start(retoma_app.chat)


async def _message(run, number):
    """Send a chat its message with this number, and return how long the reply took."""
    from ..adapters import retoma_app

    watch = Stopwatch()
    verify(await run.update(retoma_app.ask, 7), number * 8)
    return watch.ms


@workload("update", retoma=200, quick=5, beside="D")
async def update(trial):
    """Update sent to reply, for idle chats whose handler takes one step. It is D's counterpart."""
    chats = await repeat(lambda _: _start(trial), range(trial.warm_up + trial.count), in_flight=4)
    await asyncio.sleep(0.5)  # as in D
    samples = await repeat(lambda run: _message(run, 1), chats)
    return spread("update", samples[trial.warm_up :])


@workload("chat", retoma=1000, quick=30)
async def long_chat(trial):
    """A chat's messages from the 1,000th on, against the 10th of each of 100 other chats.

    The two take turns, so that the machine's drift meets both.
    """

    async def grown(length):
        run = await _start(trial)
        await repeat(lambda number: _message(run, number), range(1, length))
        return run

    old = await grown(trial.count)
    young = await repeat(grown, [_YOUNG] * (3 if trial.quick else _SAMPLES), in_flight=4)
    pairs = [
        (await _message(run, _YOUNG), await _message(old, number))
        for number, run in enumerate(young, trial.count)
    ]
    early, late = map(statistics.median, zip(*pairs, strict=True))
    return {
        f"message {_YOUNG} ms": early,
        f"message {trial.count:,} ms": late,
        f"message {trial.count:,} / message {_YOUNG}": late / early,
    }
