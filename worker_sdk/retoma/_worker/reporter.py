"""Sends a worker's reports, many to a message, until each has its receipt."""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable
from time import monotonic

from retoma._client.connection import Backoff
from retoma._client.transport import Duplex, Transport
from retoma._shared.errors import InvalidArgument, PermissionDenied, RetomaError, Unauthenticated
from retoma._shared.sizes import LARGE
from retoma._shared.yielding import after_the_work
from retoma.v1.worker_service_pb2 import Delivery, Report, Reports

# A message ends with the report that takes it past this.
_MESSAGE_BYTES = LARGE
_RETRY_PAUSE = 0.25
# A stream that stays silent this long with reports outstanding is opened anew.
_SILENCE = 15.0

# Told whether the report was accepted.
Done = Callable[[bool], None]


def is_transient(error: RetomaError) -> bool:
    """Return whether a worker should keep trying.

    It stops only where its own settings are at fault.
    """
    return not isinstance(error, Unauthenticated | PermissionDenied | InvalidArgument)


class Reporter:
    """Keeps a stream of reports open, and sends again those that have no receipt when it breaks."""

    def __init__(
        self, transport: Transport, worker: str, deliver: Callable[[Delivery, float], None]
    ) -> None:
        self._transport = transport
        self._worker = worker
        self._deliver = deliver
        self._numbers = itertools.count(1)
        self._open: dict[int, tuple[Report, Done | None, float]] = {}
        self._unsent: deque[int] = deque()
        self._ready = asyncio.Event()
        self._heard_at = 0.0

    @property
    def idle(self) -> bool:
        return not self._open

    def send(self, report: Report, done: Done | None = None) -> None:
        number = report.id = next(self._numbers)
        if not self._open:
            self._heard_at = monotonic()
        self._open[number] = report, done, monotonic()
        self._queue(number)

    async def run(self) -> None:
        backoff = Backoff()
        while True:
            duplex = self._transport.duplex("Report")
            self._unsent = deque(self._open)
            self._ready.set()
            self._heard_at = opened = monotonic()
            tasks = [asyncio.create_task(work(duplex)) for work in (self._read, self._write)]
            try:
                while not (done := (await asyncio.wait(tasks[:1], timeout=_SILENCE / 3))[0]):
                    if self._open and monotonic() - self._heard_at > _SILENCE:
                        break
                for task in done:
                    task.result()
            except RetomaError as error:
                if not is_transient(error):
                    raise
                backoff = Backoff() if self._heard_at > opened else backoff
            finally:
                duplex.close()
                for task in tasks:
                    task.cancel()
            await backoff.wait()

    def _queue(self, number: int) -> None:
        self._unsent.append(number)
        self._ready.set()

    async def _write(self, duplex: Duplex) -> None:
        while True:
            await self._ready.wait()
            reports, size = [], 0
            while self._unsent and size < _MESSAGE_BYTES:
                if (entry := self._open.get(self._unsent.popleft())) is not None:
                    reports.append(entry[0])
                    size += entry[0].ByteSize()
            if not self._unsent:
                self._ready.clear()
            if reports:
                await duplex.write(Reports(worker=self._worker, reports=reports))

    async def _read(self, duplex: Duplex) -> None:
        while True:
            receipts = await duplex.read()
            self._heard_at = monotonic()
            asked_at = 0.0
            for accepted, numbers in ((True, receipts.accepted), (False, receipts.refused)):
                for number in numbers[:]:
                    if (entry := self._open.pop(number, None)) is not None:
                        _, done, asked_at = entry
                        if done is not None:
                            done(accepted)
            for number in receipts.retry[:]:
                asyncio.get_running_loop().call_later(_RETRY_PAUSE, self._queue, number)
            self._deliver(receipts.delivery, asked_at)
            await after_the_work(len(receipts.accepted) + len(self._open))
