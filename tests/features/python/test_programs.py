"""Seeded programs of nested timeouts, task groups and cancels.

Each is compared with plain asyncio, and with its own replay after every event.
"""

import asyncio
import random
import selectors
from contextlib import suppress

import pytest

from retoma import activity, deadline, workflow
from retoma._replay.instance import Instance
from retoma._replay.turns import replay, take_turn
from retoma.v1 import history_pb2 as history
from retoma.v1.history_pb2 import Event, Payload, Start
from retoma.v1.worker_service_pb2 import Turn

SEEDS = range(400)


def generate(seed, *, failing_cleanup=False):
    """Return a program as a tree. No two sums of its delays are equal, so nothing is a tie."""
    dice = random.Random(seed)

    def node(depth):
        kinds = ["timeout", "deadline", "wait_for", "group", "gather", "cancel", "finally"]
        kinds += ["sequence", "shield", "handle"]
        leaves = ["sleep", "work", "work", "fail", *["fail when cancelled"] * failing_cleanup]
        kind = dice.choice(kinds if depth and dice.random() < 0.85 else leaves)
        count = 0 if kind in leaves else dice.choice((2, 3))
        name = f"{kind} {dice.randrange(10**6)}"
        return (
            kind,
            name,
            round(dice.uniform(0.1, 1 + depth), 6),
            [node(depth - 1) for _ in range(count)],
        )

    return node(4)


class Interpreter:
    """Runs a program, and notes when and how each of its nodes ends."""

    def __init__(self, work, limit):
        self.trace, self._work, self._limit = [], work, limit

    def note(self, name, outcome):
        self.trace.append((round(asyncio.get_running_loop().time(), 6), name, outcome))

    async def run(self, node):
        try:
            await self._run(*node)
        except BaseException as error:
            if not isinstance(error, GeneratorExit):
                self.note(node[1], _kind_of(error))
            raise
        self.note(node[1], "ended")

    async def _run(self, kind, name, delay, children):
        first, *others = children or [None]
        if kind == "sleep":
            await asyncio.sleep(delay)
        elif kind == "work":
            await self._work(delay)
        elif kind == "fail":
            await asyncio.sleep(delay)
            raise ValueError
        elif kind == "fail when cancelled":
            try:
                await asyncio.sleep(delay)
            finally:
                raise ValueError
        elif kind in ("timeout", "deadline"):
            with suppress(TimeoutError):
                async with (asyncio.timeout if kind == "timeout" else self._limit)(delay):
                    await self.run(first)
        elif kind == "wait_for":
            await self._wait_for(first, delay)
        elif kind == "group":
            async with asyncio.TaskGroup() as group:
                for child in others:
                    group.create_task(self.run(child))
                await self.run(first)
        elif kind == "gather":
            await asyncio.gather(*map(self.run, children), return_exceptions=True)
        elif kind == "cancel":
            task = asyncio.create_task(self.run(first))
            await asyncio.sleep(delay)
            task.cancel()
            await asyncio.wait([task])
        elif kind == "finally":
            try:
                await self.run(first)
            finally:
                await self._work(delay)
        elif kind == "shield":
            await asyncio.shield(self.run(first))
        elif kind == "handle":
            try:
                await self.run(first)
            except* ValueError:
                self.note(name, "handled")
            await self._work(delay)
        else:
            for child in children:
                await self.run(child)

    async def _wait_for(self, node, delay):
        await asyncio.wait_for(self.run(node), delay)


class PlainInterpreter(Interpreter):
    async def _wait_for(self, node, delay):
        # What `wait_for` is from Python 3.12 on, and in a workflow on every version.
        async with asyncio.timeout(delay):
            await self.run(node)


def _kind_of(error):
    if isinstance(error, BaseExceptionGroup):
        return "errors"
    return "timeout" if isinstance(error, TimeoutError) else type(error).__name__


class _SkippingSelector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "the program waits for nothing"
        self.now += timeout
        return []


def on_plain_asyncio(program, cancel_at):
    loop = asyncio.SelectorEventLoop(clock := _SkippingSelector())
    loop.time = lambda: clock.now
    loop.set_exception_handler(lambda *_: None)
    interpreter = PlainInterpreter(asyncio.sleep, asyncio.timeout)
    task = loop.create_task(interpreter.run(program))
    if cancel_at:
        loop.call_at(cancel_at, task.cancel)
    with suppress(Exception, asyncio.CancelledError):
        loop.run_until_complete(task)
    trace = list(interpreter.trace)
    while left := asyncio.all_tasks(loop):
        loop.run_until_complete(asyncio.wait(left))
    loop.close()
    return trace


@activity
async def work(seconds: float) -> None: ...


class Run:
    """A workflow's instance, with the test as its server."""

    def __init__(self, program):
        self.interpreter = interpreter = Interpreter(work, deadline)
        self._given = {}

        @workflow
        async def flow() -> None:
            await interpreter.run(program)

        self.instance = Instance(flow, b"key", Start(id="run", workflow="flow", semantics=1))

    def play(self, cancel_at):
        """Take every turn. Returns each record, with the trace as it was after that turn."""
        due = {0: (cancel_at, Event(kind=history.KIND_CANCEL))} if cancel_at else {}
        now, inputs, turns = 0.0, [], []
        while True:
            take_turn(self.instance, turn := Turn(), 1000 + now, inputs)
            turns.append((turn.record, list(self.interpreter.trace)))
            for event in turn.record.events:
                if event.kind == history.KIND_CANCEL:
                    due = {s: it for s, it in due.items() if it[1].kind != history.KIND_RESULT}
                elif event.kind == history.KIND_TIMER:
                    fired = Event(kind=history.KIND_TIMER_FIRED, step=event.step)
                    due[event.step] = now + event.seconds, fired
                elif event.kind == history.KIND_ACTIVITY:
                    done = Event(kind=history.KIND_RESULT, step=event.step, payload=_NULL)
                    due[event.step] = now + float(event.preview), done
                elif event.kind == history.KIND_WITHDRAW:
                    due.pop(event.step, None)
            if self.instance.ended:
                self.instance.close()
                return [(self._stored(record), trace) for record, trace in turns]
            now, event = due.pop(min(due, key=lambda step: due[step][0]))
            event.number = len(turns)
            self._given[event.number] = event
            inputs = [event]

    def _stored(self, record):
        """Fill in the inputs, which a turn only numbers."""
        for event in record.events:
            if event.number:
                event.MergeFrom(self._given[event.number])
        return record


_NULL = Payload(json="null")


def cancel_time(seed):
    dice = random.Random(f"cancel {seed}")
    return round(dice.uniform(0.1, 3), 6) if dice.random() < 0.4 else None


def test_a_program_does_what_it_does_on_plain_asyncio():
    compared = 0
    for seed in SEEDS:
        program, cancel_at = generate(seed), cancel_time(seed)
        # A run's cancel stops every step, which is more than cancelling its task does.
        if cancel_at and any(word in repr(program) for word in ("shield", "cancel")):
            cancel_at = None
        expected = on_plain_asyncio(program, cancel_at)
        assert sorted(Run(program).play(cancel_at)[-1][1]) == sorted(expected), f"seed {seed}"
        compared += len(expected)
    assert compared > 5 * len(SEEDS)


@pytest.mark.parametrize("failing_cleanup", [False, True])
def test_a_replay_is_where_the_run_was_after_every_event(failing_cleanup):
    for seed in SEEDS:
        program = generate(seed, failing_cleanup=failing_cleanup)
        turns, again = Run(program).play(cancel_time(seed)), Run(program)
        for record, trace in turns:
            replay(again.instance, record)
            assert again.interpreter.trace == trace, f"seed {seed}, turn {record.turn}"
        again.instance.close()


def test_no_program_outlasts_a_cancel_through_a_task_groups_error():
    """Outside a group, an error in `finally` replaces a cancel in any Python."""
    for seed in SEEDS:
        dice = random.Random(seed)
        program = "group", "top", 0, [generate(seed), ("fail when cancelled", "bad", 9e9, [])]
        for depth in range(dice.randrange(4)):
            kind = dice.choice(["timeout", "deadline", "wait_for", "sequence", "group", "finally"])
            program = kind, str(depth), 1 if kind == "finally" else 9e8, [program]
        program = (
            "sequence",
            "all",
            0,
            [("handle", "handle", 1, [program]), ("work", "late", 1, [])],
        )
        trace = Run(program).play(0.05)[-1][1]
        outcomes = {name: outcome for _, name, outcome in trace}
        assert outcomes["handle"] == "CancelledError" and "late" not in outcomes, f"seed {seed}"
