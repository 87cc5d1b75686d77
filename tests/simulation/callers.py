"""The people and programs outside, who start runs, steer them, and check what they are told."""

import asyncio
import json
from contextlib import suppress

from retoma import DeadlineExceeded, HookClosed, RunCancelled, RunClosed, RunFailed
from retoma._shared.errors import NotFound, QueryFailed
from retoma.v1 import history_pb2 as history
from tests.simulation.programs import Author, news, poke, program, progress

_ABANDON_AFTER = 20
# Added to a signal's value when it is sent again under its key.
_REPEAT = 100
_ENDINGS = {
    RunFailed: [history.STATUS_FAILED],
    RunCancelled: [history.STATUS_CANCELLED, history.STATUS_TERMINATED],
    DeadlineExceeded: [history.STATUS_TIMED_OUT],
}


class Callers:
    def __init__(self, cluster, witness, dice, spawn):
        self.author = Author(dice)
        self._witness = witness
        self._dice = dice
        self._spawn = spawn
        self._clients = [cluster.connect(), cluster.connect()]
        self.tasks = []
        # By run id: the error that its caller got.
        self._told = {}

    def start(self, fewer):
        """Stories take the place of `fewer` runs, so that all seeds take about as long."""
        for number in range(max(2, self._dice.randint(3, 6) - fewer)):
            self._begin(self._call(f"run-{number}"))

    def check(self):
        for run_id, error in self._told.items():
            status = self._witness.state_of(run_id).status
            self._witness.require(
                status in _ENDINGS[error], "promise 6", f"{run_id} raised {error}"
            )

    def _begin(self, work):
        self.tasks.append(self._spawn(work))

    def _client(self):
        return self._dice.choice(self._clients)

    async def _call(self, run_id):
        dice, witness, operations = self._dice, self._witness, self.author.operations
        await asyncio.sleep(dice.uniform(0, 4))
        fate = dice.choice([None, None, None, "deadline", "cancel", "terminate", "abandon"])
        known = len(operations)
        body = self.author.workflow(dice.choice([1, 2, 2]), fate and "run")
        for operation in list(operations.values())[known:]:
            if operation["op"] in ("ask", "listen"):
                self._begin(self._answer(operation))
        options = {"deadline": dice.uniform(0, 8)} if fate == "deadline" else {}
        if fate == "abandon":
            with suppress(TimeoutError, RunFailed, RunCancelled):
                async with asyncio.timeout(dice.uniform(0, 8)):
                    await self._client().execute(program, body, [], id=run_id)
            return
        if fate is None and dice.random() < 0.1:
            # A caller who keeps coming back is never taken to have left.
            body.insert(0, {"op": "sleep", "tag": 0, "seconds": _ABANDON_AFTER + 5})
            with suppress(RunFailed):
                await self._client().execute(
                    program, body, [], id=run_id, abandon_after=_ABANDON_AFTER
                )
            return
        if fate is None and dice.random() < 0.3:
            # With no id, its first turn goes ahead of its first commit.
            with suppress(RunFailed):
                await self._client().execute(program, body, [], abandon_after=_ABANDON_AFTER)
            return
        run = await self._client().start(program, body, [], id=run_id, **options)
        witness.require(witness.state_of(run_id), "promise 1", f"{run_id} is not stored")
        self._begin(self._signal(run_id))
        if dice.random() < 0.3:
            self._begin(self._read(run_id, dice.choice(["default", "work"])))
        if dice.random() < 0.2:
            self._begin(self._query(run_id))
        if fate in ("cancel", "terminate"):
            self._begin(self._stop(run_id, fate))
        try:
            result = await run.result()
        except tuple(_ENDINGS) as error:
            self._told[run_id] = type(error)
            witness.require(fate or type(error) is RunFailed, "progress", f"{run_id}: {error}")
        else:
            stored = witness.histories[witness.tables.ids["default", run_id]][-1][0].events[-1]
            same = json.loads(stored.payload.json or "null") == result
            witness.require(same, "promise 1", f"the result of {run_id} is not the stored one")

    async def _signal(self, run_id):
        dice, witness = self._dice, self._witness
        for value in range(1, dice.randint(1, 6)):
            await asyncio.sleep(dice.choice([0, 0.3, 1, 2]))
            key = dice.choice([None, None, f"key-{value}"])
            try:
                await self._client().run(run_id).signal(poke, value, key=key)
            except RunClosed:
                witness.refused.add((run_id, value))
                return
            witness.signals[run_id, value] = witness.store.clock.now()
            if key:
                self._begin(self._signal_again(run_id, value + _REPEAT, key))

    async def _signal_again(self, run_id, value, key):
        """A repeat under a key is dropped, and gets the first reply even if the run has ended."""
        self._witness.refused.add((run_id, value))
        await asyncio.sleep(self._dice.uniform(0, 4))
        try:
            await self._client().run(run_id).signal(poke, value, key=key)
        except RunClosed as error:
            self._witness.require(False, "promise 8", f"a repeated signal got: {error}")

    async def _query(self, run_id):
        await asyncio.sleep(self._dice.uniform(0, 5))
        with suppress(QueryFailed):
            await self._client().run(run_id).query(progress)

    async def _stop(self, run_id, how):
        await asyncio.sleep(self._dice.uniform(0, 8))
        await getattr(self._client().run(run_id), how)()
        state = self._witness.state_of(run_id)
        stored = state.closed_at or (how == "cancel" and state.cancel_stage)
        self._witness.require(stored, "promise 1", f"{how} of {run_id} is not stored")

    async def _answer(self, operation):
        tag = operation["tag"]
        await asyncio.sleep(self._dice.uniform(0, 5))
        if operation["op"] == "listen":
            await self._client().publish(news, {"tag": tag})
            return
        with suppress(HookClosed, NotFound):
            await self._client().resume(f"hook-{tag}", tag)

    async def _read(self, run_id, stream):
        """A reader gets each chunk once, in order, and no step's output twice."""
        chunks, offsets = [], []
        with suppress(*_ENDINGS):
            async for chunk in self._client().run(run_id).stream(stream):
                offsets.append(chunk.offset)
                if chunk.reset:
                    chunks = [kept for kept in chunks if kept.source != chunk.source]
                else:
                    chunks.append(chunk)
        tags = [chunk.value if stream == "default" else chunk.value[0] for chunk in chunks]
        once = offsets == sorted(set(offsets)) and len(tags) == len(set(tags))
        self._witness.require(once, "streams", f"the reader of {run_id} was left with {chunks}")
