"""Rebuilding a run's code from its history."""

import asyncio
from collections.abc import Mapping
from time import monotonic
from typing import Any

from retoma._client.connection import Connection
from retoma._errors import RunNotFound
from retoma._replay.instance import Instance
from retoma._replay.loop import WorkflowFault
from retoma._workflows import Workflow
from retoma.v1.history_pb2 import Record, Start
from retoma.v1.worker_service_pb2 import Activation, ReplayRequest

# Other work gets the event loop at least this often during a long replay.
_SLICE = 0.01
_AT_ONCE = 32


class Replayer:
    def __init__(
        self, connection: Connection, workflows: Mapping[str, Workflow[..., Any]], verify: bool
    ) -> None:
        self._connection = connection
        self._workflows = workflows
        self._verify = verify
        self._room = asyncio.Semaphore(_AT_ONCE)

    def fresh(self, key: bytes, start: Start) -> Instance:
        if start.workflow not in self._workflows:
            raise WorkflowFault(f"This worker has no workflow {start.workflow!r}.")
        # A copy, or the run would keep the whole delivery that it came in.
        own = Start()
        own.CopyFrom(start)
        instance = Instance(self._workflows[start.workflow], key, own)
        if self._verify:
            instance.transcript = []
        return instance

    async def rebuild(self, where: Activation) -> Instance:
        """Raises `WorkflowFault` if the code does not fit, and `RunNotFound` if the run is gone."""
        instance: Instance | None = None
        at = where.first_record
        try:
            async with self._room:
                while at < where.records:
                    request = ReplayRequest(run=where.run, start=at, end=where.records)
                    page = await self._connection.call("Replay", request, forever=True)
                    if not page.records:
                        break
                    at += len(page.records)
                    pause_at = monotonic() + _SLICE
                    for body in page.records:
                        record = Record.FromString(body)
                        instance = instance or self.fresh(where.run, record.events[0].start)
                        instance.replay(record)
                        if monotonic() > pause_at:
                            await asyncio.sleep(0)
                            pause_at = monotonic() + _SLICE
            if instance is None or instance.turns != where.turns:
                raise RunNotFound("the run's history has been deleted")
        except BaseException:
            if instance is not None:
                instance.close()
            raise
        return instance
