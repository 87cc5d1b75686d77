"""Random programs, and the workflow that interprets them.

A program is a list of operations, and an operation is a dict with `op` and a `tag` of its own.
The workflow returns what it saw, as a list of [op, tag, value].
"""

import asyncio
import itertools
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from retoma import (
    ActivityError,
    ChildError,
    Concurrency,
    DeadlineExceeded,
    Query,
    Retry,
    RunCancelled,
    RunClosed,
    Signal,
    activity,
    activity_info,
    continue_as_new,
    deadline,
    emit,
    now,
    sleep,
    step,
    wait_for_event,
    workflow,
)
from retoma._replay.context import running_instance
from tests.simulation.determinism import Process

FOR_EVER = 1e6
CLEANUP = 4
SLOTS = 2
SWALLOWED = "the run's cancel was swallowed"

poke = Signal("poke", int)
progress = Query("progress", list[Any])
news = Signal("news", dict[str, int])


@dataclass
class Life:
    """One worker process."""

    process: Process = field(default_factory=Process, repr=False)
    crashed: bool = False
    drained: bool = False
    # What the servers call it. It takes a new id each time that it joins.
    id: str = ""


@dataclass
class Execution:
    tag: int
    attempt: int
    key: str
    life: Life
    running: bool = True


current_life = ContextVar("current_life")
# What the world outside has seen, which no crash undoes. It is told of each execution.
current_witness = ContextVar("current_witness")


class Planned(Exception):
    pass


async def _execute(tag, seconds, failures):
    info = activity_info()
    execution = Execution(tag, info.attempt, info.idempotency_key, current_life.get())
    current_witness.get().began(execution)
    try:
        if tag % 3 == 0:
            await emit([tag, info.attempt], stream="work")
        await asyncio.sleep(seconds)
    finally:
        execution.running = False
    if info.attempt <= failures:
        raise Planned(info.attempt)
    return [tag, info.attempt]


@activity
async def work(tag: int, seconds: float, failures: int) -> list[int]:
    return await _execute(tag, seconds, failures)


@activity(limits=[Concurrency("slots", SLOTS)])
async def scarce(tag: int, seconds: float, failures: int) -> list[int]:
    return await _execute(tag, seconds, failures)


@workflow(cleanup=CLEANUP)
async def program(operations: list[Any], seen: list[Any]) -> list[Any]:
    progress.on(lambda: seen)
    await _Interpreter(seen).run(operations)
    return seen


class _Interpreter:
    def __init__(self, seen):
        self.seen = seen

    async def run(self, operations, *, cleaning=False):
        for operation in operations:
            if running_instance().cancelled and not cleaning:
                running_instance().loop.refuse(f"{SWALLOWED} before operation {operation['tag']}")
            fields = dict(operation)
            op = fields.pop("op")
            try:
                value = await getattr(self, f"_{op}")(**fields)
            except (ActivityError, ChildError, DeadlineExceeded, RunCancelled, RunClosed) as error:
                op, value = "error", type(error).__name__
            self.seen.append([op, operation["tag"], value])

    async def _work(self, tag, kind, seconds, failures, attempts, timeout, shielded):
        retry = Retry(attempts=attempts, first_delay=0.2, max_delay=1)
        options = {"retry": retry, "timeout": timeout, "cancellable": not shielded}
        if kind == "inline":
            return await step(f"{tag},", partial(_execute, tag, seconds, failures), **options)
        chosen = scarce if kind == "scarce" else work
        return await chosen.options(**options)(tag, seconds, failures)

    async def _sleep(self, tag, seconds):
        began = now().timestamp()
        await sleep(seconds)
        return now().timestamp() - began - seconds

    async def _receive(self, tag, seconds):
        return await poke.receive(timeout=seconds)

    async def _ask(self, tag, seconds):
        hook = poke.hook(f"hook-{tag}", expires=seconds)
        try:
            return await hook.receive()
        finally:
            hook.close()

    async def _listen(self, tag, seconds):
        return await wait_for_event(news, match={"tag": tag}, timeout=seconds)

    async def _emit(self, tag):
        await emit(tag)

    async def _parallel(self, tag, branches):
        async with asyncio.TaskGroup() as group:
            for branch in branches:
                group.create_task(self.run(branch))

    async def _race(self, tag, branches):
        tasks = [asyncio.create_task(self.run(branch)) for branch in branches]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _scope(self, tag, seconds, body):
        async with deadline(seconds):
            await self.run(body)

    async def _timeout(self, tag, seconds, body):
        with suppress(TimeoutError):
            await asyncio.wait_for(self.run(body), seconds)

    async def _guard(self, tag, body, cleanup):
        try:
            await self.run(body)
        finally:
            await self.run(cleanup, cleaning=True)

    async def _child(self, tag, body, seconds, detached, handled):
        child = program.options(id=f"child-{tag}", deadline=seconds, detached=detached)
        if not handled:
            return len(await child(body, []))
        handle = await child.start(body, [])
        await (handle.cancel() if tag % 4 == 0 else handle.signal(poke, -tag))
        return None if detached else len(await handle)

    async def _again(self, tag, body):
        continue_as_new(body, self.seen)

    async def _fail(self, tag):
        raise Planned


class Author:
    """Writes programs that end, provided that every stop reaches all that it should.

    `stopped` says what will stop the code: "run" for its run's cancel or deadline, "block" for a
    scope or a race, and None for nothing. Only code that will be stopped may wait for ever.
    """

    def __init__(self, dice):
        self._dice = dice
        self._tags = itertools.count(1)
        # By tag.
        self.operations = {}

    def workflow(self, depth, stopped):
        body, luck = self._block(depth, stopped), self._dice.random()
        if luck < 0.2 and depth:
            body.append(self._operation("again", body=self.workflow(depth - 1, stopped)))
        elif luck > 0.95:
            body.append(self._operation("fail"))
        return body

    def _block(self, depth, stopped):
        return [self._any(depth, stopped) for _ in range(self._dice.randint(1, 1 + min(depth, 2)))]

    def _operation(self, op, **fields):
        tag = next(self._tags)
        self.operations[tag] = {"op": op, "tag": tag, **fields}
        return self.operations[tag]

    def _seconds(self, stopped=None):
        if stopped and self._dice.random() < 0.3:
            return FOR_EVER
        return self._dice.choice([0.01, 0.1, 0.5, 1, 2, 4])

    def _any(self, depth, stopped):
        dice = self._dice
        ops = ["work"] * 5 + ["sleep", "receive", "receive", "ask", "listen", "emit"]
        op = dice.choice(
            ops + ["parallel", "race", "scope", "timeout", "guard", "child", "child"] * depth
        )
        depth -= 1
        if op == "work":
            return self._work(stopped)
        if op == "emit":
            return self._operation(op)
        if op in ("parallel", "race"):
            others = stopped or ("block" if op == "race" else None)
            rest = [self._block(depth, others) for _ in range(dice.randint(1, 2))]
            return self._operation(op, branches=[self._block(depth, stopped), *rest])
        if op in ("scope", "timeout"):
            body = self._block(depth, stopped or "block")
            return self._operation(op, seconds=self._seconds(), body=body)
        if op == "guard":
            cleanup = self._block(0, stopped if stopped == "run" else None)
            return self._operation(op, body=self._block(depth, stopped), cleanup=cleanup)
        if op == "child":
            detached = dice.random() < 0.15
            seconds = self._seconds() if dice.random() < 0.3 else None
            body = self.workflow(depth, "run" if seconds or (stopped and not detached) else None)
            handled = dice.random() < 0.3
            return self._operation(
                op, body=body, seconds=seconds, detached=detached, handled=handled
            )
        return self._operation(op, seconds=self._seconds(stopped))

    def _work(self, stopped):
        dice = self._dice
        kind, shielded = dice.choice(["plain", "plain", "inline", "scarce"]), dice.random() < 0.15
        seconds = dice.choice([0, self._seconds(None if shielded or kind == "scarce" else stopped)])
        timeout = 2 * FOR_EVER if seconds == FOR_EVER else dice.choice([1.5, 5, 600])
        return self._operation(
            "work",
            kind=kind,
            seconds=seconds,
            failures=dice.choice([0, 0, 0, 1, 2]),
            attempts=dice.choice([1, 3, 3]),
            timeout=timeout,
            shielded=shielded,
        )
