"""A worker that polls this server: its mailbox, and how much room it has."""

import asyncio
from collections import deque
from collections.abc import Callable
from time import monotonic

from retoma.v1.worker_service_pb2 import Activation, Delivery, Question, Stop, Task
from retoma_server.core.run import TURN
from retoma_server.engine.directory import KnownWorker

Mail = Activation | Task | Stop | Question

_MOST_TURNS = 2000
_DELIVERY_BYTES = 16 * 1024 * 1024
# Between two polls, a worker still counts as there for this long.
_BETWEEN_POLLS = 2.0


def put_in(delivery: Delivery, mail: Mail) -> None:
    if isinstance(mail, Task):
        delivery.tasks.append(mail)
    elif isinstance(mail, Activation):
        delivery.activations.append(mail)
    elif isinstance(mail, Stop):
        delivery.stops.append(mail)
    else:
        delivery.questions.append(mail)


class Session:
    def __init__(self, worker: KnownWorker) -> None:
        self.id = worker.info.id
        self.namespace = worker.namespace
        self.lanes = worker.lanes
        self.concurrency = worker.info.concurrency
        self.draining = False
        # What it was given and has not reported, with when it was given.
        self.turns: dict[tuple[bytes, int], float] = {}
        self.tasks: dict[tuple[bytes, int], float] = {}
        # Adds mail to the receipts on its open report stream.
        self.with_receipts: Callable[[Mail], None] | None = None
        self._mailbox: deque[Mail] = deque()
        self._poll: asyncio.Future[None] | None = None
        self._there_until = 0.0
        self._seen_at = monotonic()

    @property
    def usable(self) -> bool:
        return not self.draining and (self._poll is not None or monotonic() < self._there_until)

    @property
    def deserted(self) -> bool:
        """The worker has not polled here for a while: it has failed over, or is stuck."""
        return self._poll is None and monotonic() > self._seen_at + 2 * _BETWEEN_POLLS

    def room(self, *, turns: bool) -> int:
        return _MOST_TURNS - len(self.turns) if turns else self.concurrency - len(self.tasks)

    def take(self, run: bytes, step: int) -> None:
        (self.turns if step == TURN else self.tasks)[run, step] = monotonic()

    def release(self, run: bytes, step: int) -> None:
        (self.turns if step == TURN else self.tasks).pop((run, step), None)

    def post(self, mail: Mail) -> None:
        if self._poll is None and self.with_receipts and not self._mailbox and self.usable:
            self.with_receipts(mail)  # it is between two polls
        else:
            self._mailbox.append(mail)
            self.wake()

    def wake(self) -> None:
        if self._poll is not None and not self._poll.done():
            self._poll.set_result(None)

    def arrive(self) -> None:
        self._seen_at = monotonic()
        self._there_until = self._seen_at + _BETWEEN_POLLS

    async def collect(self, timeout: float) -> Delivery:
        if not self._mailbox:
            self.wake()  # an earlier poll whose caller has gone
            loop = asyncio.get_running_loop()
            poll = self._poll = loop.create_future()
            alarm = loop.call_later(timeout, self.wake)
            try:
                await poll
            except asyncio.CancelledError:
                if self._poll is poll:
                    self._there_until = 0.0  # it hung up, and may be dead
                raise
            finally:
                alarm.cancel()
                current = self._poll is poll
                if current:
                    self._poll = None
            if not current:
                return Delivery()
        self.arrive()
        delivery, size = Delivery(), 0
        while self._mailbox and size < _DELIVERY_BYTES:
            mail = self._mailbox.popleft()
            put_in(delivery, mail)
            size += mail.ByteSize()
        return delivery
