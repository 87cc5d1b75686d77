"""One trial: orders are placed while the faults go on, and then all are accounted for."""

import asyncio
from collections import Counter
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from time import monotonic

from retoma import RetomaError
from tests.faults.chaos import app, ledger
from tests.faults.chaos.audit import LOST, STUCK, audit
from tests.faults.chaos.chats import Chats
from tests.faults.chaos.fleet import FAULTS, Fleet
from tests.faults.chaos.scenes import SCENES, Scenes
from tests.support.waiting import until

# With no fault going on, runs are stuck once none has ended for this long.
_STUCK_AFTER = 45


@dataclass
class Report:
    faults: Counter = field(default_factory=Counter)
    broken: list[tuple[str, str]] = field(default_factory=list)
    completed: int = 0
    executions: int = 0
    # Executions that a fault cut off before their result was recorded.
    unrecorded: int = 0
    payments: int = 0
    replies: int = 0
    # From the kill of a worker to the next attempt of its activity, on another.
    takeover: float = 0.0


async def trial(directory: Path, *, seed, runs, rounds, lease=None, tell=print) -> Report:
    """The seed fixes the faults' order, targets and lengths. Timing stays the machine's."""
    random, report = Random(seed), Report()
    faults = FAULTS + SCENES
    plan = [fault for _ in range(rounds) for fault in random.sample(faults, len(faults))]
    async with AsyncExitStack() as stack:
        fleet = await Fleet(directory, random, lease).start(stack)
        scenes, orders = Scenes(fleet), {}
        stack.callback(lambda: [task.cancel() for task in orders.values()])
        stack.callback((chats := Chats(fleet.clients)).cancel)
        for index, fault in enumerate(plan):
            tell(f"{index + 1}/{len(plan)} {fault.replace('_', ' ')}, after {len(orders):,} runs")
            numbers = range(len(orders), runs * (index + 1) // len(plan))
            span = fleet.lease / 2
            for place, number in enumerate(numbers):
                delay = span * place / len(numbers)
                orders[number] = asyncio.create_task(_order(fleet, number, delay))
            await asyncio.sleep(span * random.uniform(0.2, 0.6))
            if fault in SCENES:
                report.broken += await getattr(scenes, fault)()
            else:
                await getattr(fleet, fault)()
            report.faults[fault] += 1

        report.replies, broken = await chats.finish(_STUCK_AFTER * 2)
        report.broken += broken
        waiting = set(orders.values())
        while waiting:
            ended, waiting = await asyncio.wait(waiting, timeout=_STUCK_AFTER)
            if not ended:
                break
        results = await _results(fleet, orders, report)
        entries = [entry for entry in ledger.read(fleet.ledger) if entry.order >= 0]
        report.broken += audit(results, entries)
        report.completed, report.executions = len(results), len(entries)
        report.unrecorded = len(entries) - len({(entry.order, entry.step) for entry in entries})
        report.payments = len({entry.key for entry in entries if entry.step == "pay"})
        for process in (*fleet.servers, *fleet.workers):
            assert process.alive, f"a process ended by itself:\n{process.log[-4000:]}"
        report.takeover = await _takeover(fleet)
    return report


async def _order(fleet, number, delay):
    await asyncio.sleep(delay)
    clients = fleet.clients
    run = await clients[number % 2].start(app.order, number, app.Done(), id=f"order-{number}")
    for note in app.NOTES if app.way_of(number) == "signals" else ():
        await clients[note % 2].run(run.id).signal(app.note, note)
    return await run.result()


async def _results(fleet, orders, report):
    results = {}
    for number, task in orders.items():
        if not task.done():
            explanation = (await fleet.clients[0].run(f"order-{number}").describe()).explanation
            report.broken.append((STUCK, f"order {number}: {explanation}"))
            continue
        try:
            results[number] = task.result()
        except RetomaError as error:
            report.broken.append((LOST, f"order {number}: {error!r}"))
    return results


async def _takeover(fleet):
    def attempts():
        return [entry for entry in ledger.read(fleet.ledger) if entry.step == "hold"]

    fleet.ledger.rename(fleet.ledger.with_suffix(".orders"))
    run = await fleet.clients[0].start(app.held, 0)
    first = (await until(attempts))[0]
    killed_at = monotonic()
    next(worker for worker in fleet.workers if worker.pid == first.pid).kill()
    await asyncio.wait_for(run.result(), _STUCK_AFTER)
    return attempts()[1].at - killed_at
