"""Rebuilds activities' large inputs, which are stored as differences, for whoever lacks them."""

import asyncio
from collections import OrderedDict

from retoma._payloads.splicing import Texts, rebuild
from retoma.v1.history_pb2 import Arguments, StepInput
from retoma.v1.worker_service_pb2 import Task
from retoma_server.core.blocking import Stall
from retoma_server.engine.jobs import Job
from retoma_server.engine.runtime import Runtime
from retoma_server.engine.service import Service
from retoma_server.engine.tasks import log

_AT_ONCE = 4
_CACHE_BYTES = 32 * 1024 * 1024

# A run, and the first record of one of its histories.
_History = tuple[bytes, int]


class StepInputs(Service):
    """Completes tasks with their inputs. It keeps each run's last, which the next one builds on."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._reading = asyncio.Semaphore(_AT_ONCE)
        self._completing: set[tuple[bytes, int]] = set()
        self._latest: OrderedDict[_History, tuple[int, Texts]] = OrderedDict()
        self._cached_bytes = 0

    def start(self) -> None:
        self._runtime.effects.on_stored_input = self._complete_soon

    async def read(self, key: bytes, history: int, step: int) -> Arguments | None:
        """Return a step's input, or None if none is stored. Raises `ValueError` for damage."""
        async with self._reading:
            known, texts = self._latest.get((key, history), (0, {}))
            bodies = await self._runtime.store.runs.input_chain(key, history, step, [known])
            if not (chain := [StepInput.FromString(body) for body in bodies]):
                return None
            arguments, texts = rebuild(chain, texts if chain[0].base else {})
        if texts:
            self._keep((key, history), step, texts)
        return arguments

    def _complete_soon(self, worker: str, task: Task) -> None:
        if (task.run, task.claim) not in self._completing:
            self._completing.add((task.run, task.claim))
            self._runtime.tasks.spawn(self._complete(worker, task))

    async def _complete(self, worker: str, task: Task) -> None:
        """Send a task with its input. After a failure, the worker's next renewal asks again."""
        try:
            arguments = await self.read(task.run, task.stored_in, task.step)
        except ValueError as error:
            log.error("an input could not be rebuilt", run=task.run_id, step=task.step)
            why = f"The input of step {task.step} cannot be read: {error}"
            self._runtime.committer.submit(Job(task.run, Stall(why)))
            return
        finally:
            self._completing.discard((task.run, task.claim))
        if arguments is not None:
            task.ClearField("stored_in")
            task.arguments = arguments.SerializeToString()
            self._runtime.effects.send(worker, task)

    def _keep(self, history: _History, step: int, texts: Texts) -> None:
        self._cached_bytes += _size(texts) - _size(self._latest.pop(history, (0, {}))[1])
        self._latest[history] = step, texts
        while self._cached_bytes > _CACHE_BYTES:
            self._cached_bytes -= _size(self._latest.popitem(last=False)[1][1])


def _size(texts: Texts) -> int:
    return sum(len(text) for both in texts.values() for text in both)
