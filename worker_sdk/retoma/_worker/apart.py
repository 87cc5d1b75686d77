"""Sends reports by calls of their own, which a proxy can refuse without harm to the others."""

import asyncio
from collections.abc import Callable
from functools import partial

import structlog

from retoma._client.allowance import Allowance
from retoma._client.transport import Transport
from retoma._shared.errors import DeadlineExceeded, PayloadTooLarge, RetomaError
from retoma._worker.reporter import (
    LARGE_REPORT,
    RETRY_PAUSE,
    Done,
    OpenReport,
    Reporter,
    is_transient,
    settle,
)
from retoma._worker.stand_ins import ended_by, results_in, stand_in_for
from retoma.v1.worker_service_pb2 import Delivery, Reports

_log = structlog.get_logger("retoma.worker")

# How many calls may carry reports apart at once.
CALLS_APART = 4
_TIMEOUT = 60.0
# In bytes a second. However often calls time out, none is given longer than this rate needs.
_SLOWEST_LINK = 1000


class ApartSender:
    """Sends the reports that a `Reporter` has set aside, until each has a receipt or a stand-in."""

    def __init__(
        self,
        transport: Transport,
        worker: str,
        reporter: Reporter,
        deliver: Callable[[Delivery, float], None],
    ) -> None:
        self._transport = transport
        self._worker = worker
        self._reporter = reporter
        self._deliver = deliver
        self._allowance = Allowance()
        self._calls = 0

    @property
    def idle(self) -> bool:
        return not self._calls

    async def run(self) -> None:
        """Make one call after another, each with a safe amount of reports or with one."""
        waiting = self._reporter.set_aside
        while True:
            entries = [await waiting.get()]
            size = entries[0][0].ByteSize()
            while size < LARGE_REPORT and not waiting.empty():
                entries.append(waiting.get_nowait())
                size += entries[-1][0].ByteSize()
            self._calls += 1
            try:
                await self._send(entries)
            finally:
                self._calls -= 1

    async def _send(self, entries: list[OpenReport]) -> None:
        reports = [report for report, _, _ in entries]
        unanswered = {entry[0].id: entry for entry in entries}
        request, factor = Reports(worker=self._worker, reports=reports), self._allowance.factor
        timeout = min(_TIMEOUT * factor, _TIMEOUT + request.ByteSize() / _SLOWEST_LINK)
        try:
            receipts = await self._transport.call("ReportApart", request, timeout)
        except PayloadTooLarge as refusal:
            if len(entries) == 1:
                self._replace(entries[0], refusal)
                return
            for entry in entries:
                await self._send([entry])
            return
        except RetomaError as error:
            if not is_transient(error):
                raise
            if isinstance(error, DeadlineExceeded) and timeout == _TIMEOUT * factor:
                self._allowance.ran_out(factor)
        else:
            self._deliver(receipts.delivery, settle(unanswered, receipts))
            self._reporter.tell_ended([each for report in reports for each in ended_by(report)])
        if unanswered:
            await asyncio.sleep(RETRY_PAUSE)
            for entry in unanswered.values():
                self._reporter.set_aside.put_nowait(entry)

    def _replace(self, entry: OpenReport, refusal: PayloadTooLarge) -> None:
        """Send what stands in for a report that cannot pass, once any results in it are told."""
        report, done, sent_at = entry
        _log.warning("a report is too large", bytes=report.ByteSize(), reason=str(refusal))
        if done is not None and report.HasField("emission"):
            done = partial(_as_refused, done)  # so that the attempt stops
        stand_in, results = stand_in_for(report, refusal), results_in(report)
        left = len(results) + 1

        def told(_: bool) -> None:
            nonlocal left
            if not (left := left - 1):
                self._reporter.take_back((stand_in, done, sent_at))

        self._reporter.be_wary()
        for result in results:
            self._reporter.send(result, told)
        told(True)


def _as_refused(done: Done, _: bool) -> None:
    done(False)
