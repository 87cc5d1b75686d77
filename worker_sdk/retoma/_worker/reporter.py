"""Sends a worker's reports, many to a message, until each has its receipt."""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable
from time import monotonic

import structlog

from retoma._client.allowance import Allowance
from retoma._client.connection import Backoff
from retoma._client.transport import Duplex, Transport
from retoma._shared.errors import InvalidArgument, PermissionDenied, RetomaError, Unauthenticated
from retoma._shared.sizes import LARGE, SAFE_BYTES, WARY_SECONDS
from retoma._shared.yielding import after_the_work
from retoma.v1.worker_service_pb2 import Delivery, Held, PollRequest, Receipts, Report, Reports

_log = structlog.get_logger("retoma.worker")

# A message ends with the report that takes it past this.
_MESSAGE_BYTES = LARGE
RETRY_PAUSE = 0.25
# A stream that stays silent this long with reports outstanding is opened anew.
_SILENCE = 15.0
# A server answers a poll sooner than this, even with nothing.
POLL_TIMEOUT = 25.0
LARGE_REPORT = SAFE_BYTES // 2
# A poll repeats no more of what has ended than this. The server's audit finds any others.
_MOST_REPEATED = 500

# Told whether the report was accepted.
Done = Callable[[bool], None]
# A report that has no receipt yet, whom to tell of that, and when it was first sent.
OpenReport = tuple[Report, Done | None, float]


def is_transient(error: RetomaError) -> bool:
    """Return whether a worker should keep trying.

    It stops only where its own settings are at fault.
    """
    return not isinstance(error, Unauthenticated | PermissionDenied | InvalidArgument)


def settle(reports: dict[int, OpenReport], receipts: Receipts) -> float:
    """Remove the reports that are accepted or refused, and return when the last was first sent."""
    asked_at = 0.0
    for accepted, numbers in ((True, receipts.accepted), (False, receipts.refused)):
        for number in numbers[:]:
            if (entry := reports.pop(number, None)) is not None:
                _, done, asked_at = entry
                if done is not None:
                    done(accepted)
    return asked_at


class Reporter:
    """Keeps a stream of reports open, and sends again those that have no receipt when it breaks.

    With `poll`, which makes the worker's next poll, the stream carries those too. Then a stream
    that a proxy has cut for its size is not sent the same again: large reports are set aside.
    """

    def __init__(
        self,
        transport: Transport,
        worker: str,
        deliver: Callable[[Delivery, float], None],
        poll: Callable[[bool], PollRequest] | None = None,
    ) -> None:
        self._transport = transport
        self._worker = worker
        self._deliver = deliver
        self._poll = poll
        self._numbers = itertools.count(1)
        self._open: dict[int, OpenReport] = {}
        self._unsent: deque[int] = deque()
        self._ready = asyncio.Event()
        self._allowance = Allowance()
        # After a silence, a stream begins with an empty message, and waits for its answer. That
        # tells a slow link from a frozen server, and lets the link clear of what was on its way.
        self._may_write = asyncio.Event()
        self._heard_at = 0.0
        # On the current stream.
        self._messages_heard = 0
        self._wants_poll = self._has_poll_answer = False
        # The reports that are to go apart from the stream.
        self.set_aside: asyncio.Queue[OpenReport] = asyncio.Queue()
        self._wary_until = 0.0
        # What those have ended: for the next poll, and in polls that have had no answer.
        self._ended_unsent: list[Held] = []
        self._ended_unanswered: deque[Held] = deque(maxlen=_MOST_REPEATED)

    @property
    def idle(self) -> bool:
        return not self._open and self.set_aside.empty()

    def send(self, report: Report, done: Done | None = None) -> None:
        number = report.id = next(self._numbers)
        if not self._open:
            self._heard_at = monotonic()
        self._open[number] = report, done, monotonic()
        self._queue(number)

    def take_back(self, entry: OpenReport) -> None:
        """Send a report on the stream, in the place of one that was set aside."""
        if not self._open:
            self._heard_at = monotonic()
        self._open[entry[0].id] = entry
        self._queue(entry[0].id)

    def be_wary(self) -> None:
        """Set large reports aside for a while."""
        self._wary_until = monotonic() + WARY_SECONDS

    def tell_ended(self, ended: list[Held]) -> None:
        """Tell the stream's server what was reported apart, perhaps to another."""
        self._ended_unsent += ended
        self.poll_again()

    def poll_again(self) -> None:
        """Send a poll, which replaces any that is waiting."""
        self._wants_poll = True
        self._ready.set()

    def poll_as_first(self) -> None:
        """Send a poll that asks again for all that the worker should hold."""
        self._has_poll_answer = False
        self.poll_again()

    async def run(self) -> None:
        backoff, is_lost = Backoff(), False
        while True:
            greets = self._poll is not None and self._allowance.factor > 1
            try:
                await self._use_a_stream(greets=greets)
            except RetomaError as error:
                if not is_transient(error):
                    raise
                if self._messages_heard > (1 if greets else 0):
                    backoff, is_lost = Backoff(), False
                elif self._poll is not None and not is_lost:
                    _log.warning("lost the server, and keeps trying", reason=str(error))
                    is_lost = True
            self._spare_the_next_stream()
            await backoff.wait()

    async def _use_a_stream(self, *, greets: bool) -> None:
        """Return when the stream has been silent for too long, or raise why it has ended."""
        duplex = self._transport.duplex("Report")
        self._unsent = deque(self._open)
        self._heard_at, self._messages_heard, self._has_poll_answer = monotonic(), 0, False
        self.poll_again()
        (self._may_write.clear if greets else self._may_write.set)()
        tasks = [asyncio.create_task(work(duplex)) for work in (self._read, self._write)]
        try:
            while not (await asyncio.wait(tasks[:1], timeout=_SILENCE / 3))[0]:
                # A server that has not answered a greeting is not just slow. 0.1.0 answers none.
                may_be_slow = self._messages_heard or self._poll is None
                factor = self._allowance.factor if may_be_slow else 1
                silence = (monotonic() - self._heard_at) / factor
                if (self._open and silence > _SILENCE) or (
                    self._poll is not None and silence > POLL_TIMEOUT
                ):
                    self._allowance.ran_out(factor)
                    return
            tasks[0].result()
        finally:
            duplex.close()
            for task in tasks:
                task.cancel()

    def _spare_the_next_stream(self) -> None:
        """Take all but a safe amount off the stream that is to come, if its server allows that."""
        room = SAFE_BYTES
        for number, (report, _, _) in list(self._open.items()) if self._poll is not None else ():
            if (size := report.ByteSize()) <= room:
                room -= size
            else:
                self.be_wary()
                self.set_aside.put_nowait(self._open.pop(number))

    def _queue(self, number: int) -> None:
        self._unsent.append(number)
        self._ready.set()

    async def _write(self, duplex: Duplex) -> None:
        if not self._may_write.is_set():
            await duplex.write(Reports(worker=self._worker))
            await self._may_write.wait()
        while True:
            await self._ready.wait()
            reports, size = [], 0
            while self._unsent and size < _MESSAGE_BYTES:
                if (entry := self._open.get(number := self._unsent.popleft())) is None:
                    continue
                length = entry[0].ByteSize()
                if length > LARGE_REPORT and monotonic() < self._wary_until:
                    self.set_aside.put_nowait(self._open.pop(number))
                else:
                    reports.append(entry[0])
                    size += length
            if not self._unsent:
                self._ready.clear()
            poll = self._next_poll(self._poll) if self._wants_poll and self._poll else None
            self._wants_poll = False
            if reports or poll is not None:
                await duplex.write(Reports(worker=self._worker, reports=reports, poll=poll))

    def _next_poll(self, make: Callable[[bool], PollRequest]) -> PollRequest:
        """Return a poll. Each is a first one until one is answered, since it may replace that."""
        poll = make(is_first := not self._has_poll_answer)
        if is_first:
            poll.ended.extend(self._ended_unanswered)
        if self._ended_unsent:
            poll.ended.extend(self._ended_unsent)
            self._ended_unanswered += self._ended_unsent
            self._ended_unsent = []
        return poll

    async def _read(self, duplex: Duplex) -> None:
        while True:
            receipts = await duplex.read()
            self._heard_at = monotonic()
            self._messages_heard += 1
            self._may_write.set()
            asked_at = settle(self._open, receipts)
            for number in receipts.retry[:]:
                asyncio.get_running_loop().call_later(RETRY_PAUSE, self._queue, number)
            self._deliver(receipts.delivery, asked_at)
            work = len(receipts.accepted) + len(self._open)
            if receipts.HasField("polled"):
                self._has_poll_answer = True
                self._ended_unanswered.clear()
                self._deliver(polled := receipts.polled, 0.0)
                await after_the_work(work + len(polled.activations) + len(polled.tasks))
                if not polled.expired:
                    self.poll_again()
            else:
                await after_the_work(work)
