"""A host with a virtual clock, and seeded random asyncio programs to run under it.

As a script it prints one digest of what the programs did, to compare between processes.
"""

import asyncio
import hashlib
import itertools
import random
from asyncio import as_completed, gather, wait, wait_for  # as users do: before Retoma is imported
from contextlib import aclosing, suppress

from retoma._replay.loop.event_loop import WorkflowLoop


class Run:
    steps = 0

    def __init__(self, main=None, semantics=2):
        self.semantics = semantics
        self.now = 0.0
        self.effects = []
        self.timers = {}
        self._numbers = itertools.count()
        self.loop = WorkflowLoop(self)
        self.task = main and self.loop.create_task(main)

    def elapsed(self):
        return self.now

    def start_timer(self, delay, fire):
        key = self.now + delay, next(self._numbers)
        self.timers[key] = fire
        self.effects.append(("start", delay))

        def cancel():
            del self.timers[key]
            self.effects.append(("cancel", delay))

        return cancel

    def finish(self):
        self.loop.drain()
        while self.timers and not self.task.done():
            key = min(self.timers)
            self.now = key[0]
            self.timers.pop(key)()
            self.loop.drain()
        return self.task.result()


class Program:
    """A random tree of asyncio's combinators. All share one generator, so order shows quickly."""

    def __init__(self, seed, effects):
        self.random = random.Random(seed)
        self.effects = effects
        self.locks = [asyncio.Lock(), asyncio.Semaphore(2)]
        self.condition = asyncio.Condition()
        self.queue = asyncio.Queue(1)
        self.event = asyncio.Event()

    def pick(self, *options):
        return options[int(self.random.random() * len(options))]

    async def node(self, depth):
        leaves = self.sleep, self.lock, self.notify, self.exchange, self.flag, self.generate
        branches = self.gather, self.wait, self.wait_for, self.timeout
        branches += self.group, self.as_completed, self.shield, self.cancel
        step = self.pick(*(branches if depth else leaves))
        outcome = "cancelled"
        try:
            await step(depth - 1)
            outcome = "ended"
        except TimeoutError:
            outcome = "timed out"
        except ExceptionGroup:
            outcome = "failed"
        finally:
            self.effects.append((step.__name__, asyncio.current_task().get_name(), outcome))
        return self.random.random()

    def delay(self):
        return self.pick(0, 1, 1, 2, 3, 5)

    def children(self, depth):
        return [self.node(depth) for _ in range(self.pick(1, 2, 3))]

    async def sleep(self, depth):
        await asyncio.sleep(self.delay())

    async def lock(self, depth):
        async with self.pick(*self.locks):
            await self.sleep(depth)

    async def notify(self, depth):
        async with self.condition:
            self.condition.notify_all()
            await wait_for(self.condition.wait(), self.delay() + 1)

    async def exchange(self, depth):
        async with asyncio.timeout(self.delay()):
            await (self.queue.put(1) if self.pick(True, False) else self.queue.get())

    async def flag(self, depth):
        self.pick(self.event.set, self.event.clear)()
        await wait_for(self.event.wait(), self.delay())

    async def generate(self, depth):
        async def items():
            while True:
                yield await self.sleep(depth)

        async with aclosing(items()) as stream:
            await anext(stream)

    async def gather(self, depth):
        tasks = [asyncio.create_task(child) for child in self.children(depth)]
        await self.sleep(depth)
        self.effects.append(await gather(*tasks))

    async def wait(self, depth):
        kinds = asyncio.create_task, gather, asyncio.shield
        futures = [self.pick(*kinds)(child) for child in self.children(depth)]
        until = self.pick(asyncio.FIRST_COMPLETED, asyncio.ALL_COMPLETED)
        done, pending = await wait(futures, timeout=self.delay(), return_when=until)
        self.effects.append([futures.index(future) for future in (*done, *pending)])
        for future in pending:
            future.cancel()

    async def wait_for(self, depth):
        await wait_for(self.node(depth), self.pick(None, 0, 1, 3))

    async def timeout(self, depth):
        async with asyncio.timeout(self.delay()):
            await self.node(depth)

    async def group(self, depth):
        async with asyncio.TaskGroup() as group:
            for child in self.children(depth):
                group.create_task(child)
            if self.pick(True, False):
                group.create_task(self.fail(depth))
                await self.sleep(depth)

    async def fail(self, depth):
        try:
            await self.sleep(depth)
        finally:
            raise ValueError

    async def as_completed(self, depth):
        results = as_completed(self.children(depth), timeout=self.delay())
        await self.sleep(depth)
        for result in results:
            self.effects.append(await result)

    async def shield(self, depth):
        await asyncio.shield(self.node(depth))

    async def cancel(self, depth):
        task = asyncio.create_task(self.node(depth))
        await self.sleep(depth)
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task


def effects_of(seed, semantics):
    run = Run(semantics=semantics)

    async def main():
        await Program(seed, run.effects).node(4)

    run.task = run.loop.create_task(main())
    run.finish()
    effects = list(run.effects)
    run.loop.seal_and_close()
    return effects


if __name__ == "__main__":
    for semantics in (1, 2):
        effects = [effects_of(seed, semantics) for seed in range(300)]
        print(hashlib.sha256(repr(effects).encode()).hexdigest()[:16])
