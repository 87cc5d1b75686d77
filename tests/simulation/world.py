"""One seed: a storm of faults, then calm, in which everything must come to its end."""

import asyncio
import sys
import traceback
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from random import Random
from unittest.mock import patch

import structlog

from retoma._worker import session
from retoma.v1.history_pb2 import Kind, Status
from retoma_server.core import run as core_run
from retoma_server.store.memory import MemoryStore
from retoma_server.store.memory import runs as memory_runs
from retoma_server.store.memory.clock import SkippableClock
from tests.simulation.audit import audit
from tests.simulation.callers import Callers
from tests.simulation.cluster import Cluster
from tests.simulation.database import is_injected
from tests.simulation.determinism import VirtualLoop, deterministic
from tests.simulation.network import ThreadlessKeeper
from tests.simulation.patching import everywhere
from tests.simulation.programs import current_witness
from tests.simulation.stories import STORIES
from tests.simulation.weather import Weather
from tests.simulation.witness import Witness

_STORM = 10.0
_PATIENCE = 300.0
_MINUTE = 1_000_020


@dataclass
class Outcome:
    violations: list[str]
    digest: str
    counts: dict[str, int]
    witness: Witness


def simulate(seed, story=None):
    """With `story`, the seed plays that one alone, without random programs."""
    loop = VirtualLoop()
    with (
        deterministic(loop, seed),
        patch.object(session, "LeaseKeeper", ThreadlessKeeper),
        _small_pages(Random(seed)),
        asyncio.Runner(loop_factory=lambda: loop) as runner,
    ):
        return runner.run(_World(seed).run(story))


@contextmanager
def _small_pages(dice):
    """Short programs then meet the partial loads and pages that only large runs would."""
    sizes = [
        (memory_runs, "FEW_ITEMS", 1),
        (core_run, "PAGE_SIZE", 1),
        (core_run, "SMALL_INPUT", 0),
        (memory_runs, "HISTORY_PAGE_BYTES", 500),
    ]
    with ExitStack() as stack:
        for module, name, size in sizes:
            if dice.random() < 0.3:
                stack.enter_context(everywhere(module, name, size))
        yield


class _World:
    def __init__(self, seed):
        self._dice = Random(seed)
        self._weather = Weather(self._dice)
        # A minute turns during the storm, for schedules.
        self._store = MemoryStore(SkippableClock(start=_MINUTE - self._dice.randint(3, 9)))
        self._witness = Witness(self._store)
        self._tasks = set()

    async def run(self, chosen):
        dice, witness, loop = self._dice, self._witness, asyncio.get_running_loop()
        current_witness.set(witness)
        loop.set_exception_handler(lambda _, it: self._crashed(str(it), it.get("exception")))
        structlog.configure(processors=[self._logged])
        cluster = Cluster(self._store, self._weather, self._spawn)
        callers = Callers(cluster, witness, dice, self._spawn)
        stories = [story(cluster, witness, self._weather) for story in self._choose(chosen)]
        cluster.start([each for story in stories for each in story.code])
        if not chosen:
            callers.start(fewer=len(stories))
        callers.tasks += [self._spawn(story.play()) for story in stories]
        for _ in range(0 if self._weather.fair else dice.choice([0, 2, 3, 4, 6])):
            loop.call_later(dice.uniform(0.5, _STORM), cluster.strike)
        await asyncio.sleep(_STORM)
        self._weather.calm = True
        give_up = loop.time() + _PATIENCE
        while (left := self._unfinished(callers)) and not witness.violations:
            await asyncio.sleep(0.5)
            witness.require(loop.time() < give_up, "progress", left)
        if not witness.violations:
            callers.check()
            for story in stories:
                story.check()
            audit(witness, callers.author.operations, fair=self._weather.fair)
        outcome = Outcome(witness.violations[:], witness.digest.hexdigest(), self._count(), witness)
        loop.set_exception_handler(lambda *_: None)
        await _end_all_tasks()
        return outcome

    def _choose(self, chosen):
        drawn = [story for story in STORIES.values() if self._dice.random() < story.share]
        stories = [STORIES[chosen]] if chosen else drawn
        return [story for story in stories if story.suits_fair_weather or not self._weather.fair]

    def _unfinished(self, callers):
        witness = self._witness
        executions = [each for of_tag in witness.executions.values() for each in of_tag]
        left = [
            f"run {state.id} is open" for state in witness.states().values() if not state.closed_at
        ]
        left += [f"{each} goes on" for each in executions if each.running]
        left += [
            f"{task.get_coro().__qualname__} waits" for task in callers.tasks if not task.done()
        ]
        left += ["a message is undelivered"] * bool(witness.tables.outbox)
        return ", ".join(left)

    def _count(self):
        counts = self._weather.counts
        for key, state in self._witness.states().items():
            counts[Status.Name(state.status)] += 1
            for record, _ in self._witness.histories[key]:
                counts.update(Kind.Name(event.kind) for event in record.events)
        return counts

    def _spawn(self, work):
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task):
        if not task.cancelled() and (error := task.exception()):
            self._crashed("a task failed", error)

    def _logged(self, _, level, event):
        if level in ("error", "exception"):
            error = event.get("exc_info")
            error = error if isinstance(error, Exception) else sys.exception() if error else None
            if "culprit" in event:
                self._witness.culprits.append(event["culprit"])
            elif not is_injected(f"{event} {error}"):
                self._crashed(event["event"], error)
        raise structlog.DropEvent

    def _crashed(self, message, error):
        trace = "".join(traceback.format_exception(error)) if error else traceback.format_exc()
        self._witness.violations.append(f"error: {message}\n{trace}")


async def _end_all_tasks():
    while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=0.001)
