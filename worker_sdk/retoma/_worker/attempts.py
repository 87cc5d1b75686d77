"""Runs attempts of activities and inline steps, and interrupts them."""

import asyncio
import threading
from collections import OrderedDict, deque
from collections.abc import Callable
from contextvars import Context
from functools import partial
from time import get_clock_info, monotonic

import structlog

from retoma._client import tracing
from retoma._payloads import wire
from retoma._payloads.signature import Call
from retoma._payloads.wire import write
from retoma._replay.attempt import ActivityInfo, current_activity
from retoma._shared import amounts
from retoma._shared.clock import Clock
from retoma._shared.durations import describe
from retoma._shared.sizes import LARGE, WORK_BYTES
from retoma._shared.time_left import current_deadline
from retoma._worker.calls import Calls
from retoma._worker.chunks import ChunkSender
from retoma._worker.metering import AttemptMeter, Meters
from retoma._worker.metrics import WorkerMetrics
from retoma._worker.outcomes import Late, is_budget_refusal, is_fatal, outcome_of
from retoma._worker.reporter import Reporter
from retoma._worker.runs import TRYING_ALONE, Runs
from retoma.v1.history_pb2 import KIND_RESULT, Event, Failure, Usage
from retoma.v1.worker_service_pb2 import Held, Outcome, Report, Stop, Task

_log = structlog.get_logger("retoma.worker")

DEFAULT_TIMEOUT = 600.0
# Ended attempts are remembered, so that a delivery that comes twice or after its stop never runs.
_REMEMBERED = 20_000
# An error this close to the deadline is taken to be the deadline, which the server reports itself.
_AT_THE_DEADLINE = 0.005 + get_clock_info("monotonic").resolution

Key = tuple[bytes, int]


class Attempt:
    """Holds the state of one attempt, from its delivery until its outcome has a receipt."""

    __slots__ = (
        "alarm",
        "beat_at",
        "began",
        "call",
        "deadline",
        "ended",
        "info",
        "key",
        "meter",
        "progress",
        "result_bytes",
        "runner",
        "sender",
        "task",
        "unsent",
    )

    def __init__(self, task: Task, call: Call | None) -> None:
        self.task = task
        # Its input, if that never left this worker.
        self.call = call
        self.key: Key = task.run, task.claim
        self.info: ActivityInfo | None = None
        self.runner: asyncio.Task[None] | None = None
        self.alarm: asyncio.TimerHandle | None = None
        # Made when it first emits.
        self.sender: ChunkSender | None = None
        # Made when it first records usage, or begins a metered call.
        self.meter: AttemptMeter | None = None
        self.ended = False
        self.result_bytes = 0
        # On the monotonic clock. `deadline` is set if it comes before the timeout.
        self.began = self.beat_at = 0.0
        self.deadline: float | None = None
        self.progress: bytes | None = None
        # Progress that the server has not been told.
        self.unsent: bytes | None = None

    @property
    def times_out_at(self) -> float:
        return self.began + (self.task.options.timeout or DEFAULT_TIMEOUT)

    @property
    def is_unrepeatable(self) -> bool:
        """Return whether it has begun, and its step could fail if it were handed back."""
        options = self.task.options
        return bool(self.began) and (options.retry.attempts == 1 or options.shielded)


class Attempts:
    """Runs a worker's attempts within its concurrency, times them and reports their outcomes."""

    def __init__(
        self,
        calls: Calls,
        runs: Runs,
        reporter: Reporter,
        clock: Clock,
        concurrency: int,
        context: Context,
        progressed: Callable[[], None],
        metrics: WorkerMetrics | None,
        meters: Meters,
    ) -> None:
        self._meters = meters
        self._metrics = metrics
        self._calls = calls
        self._runs = runs
        self._reporter = reporter
        self._clock = clock
        self._concurrency = concurrency
        self._context = context
        self._progressed = progressed
        self._loop = asyncio.get_running_loop()
        # From delivery until the server has answered for the outcome.
        self._held: dict[Key, Attempt] = {}
        self._past: OrderedDict[Key, None] = OrderedDict()
        self._queued: deque[Attempt] = deque()
        self.runners: set[asyncio.Task[None]] = set()
        self._sender_lock = threading.Lock()
        self.running = 0
        self.draining = False
        # On the monotonic clock. Past it, the work may have gone to another worker.
        self._leased_until = 0.0
        # The large results that have no receipt yet. No attempt begins while they are too many.
        self._result_bytes = 0
        self._may_begin = asyncio.Event()

    def leased(self, until: float) -> None:
        self._leased_until = until
        self._may_begin.set()

    def claims(self) -> list[Held]:
        """List the attempts that it holds, without taking their progress."""
        tasks = (attempt.task for attempt in self._held.values())
        return [Held(run=task.run, step=task.step, claim=task.claim) for task in tasks]

    def held(self) -> list[Held]:
        """List the attempts that a lease renewal names.

        Another thread may call this, so it works even while the event loop is blocked.
        """
        listed = []
        for attempt in list(self._held.values()):
            task = attempt.task
            held = Held(run=task.run, step=task.step, claim=task.claim)
            progress, attempt.unsent = attempt.unsent, None
            if progress is not None:
                wire.set_text(held.progress, progress.decode())
            if (limit := task.options.heartbeat_timeout) and attempt.beat_at and not attempt.ended:
                held.silent = monotonic() - attempt.beat_at > limit + 1
            listed.append(held)
        return listed

    def accept(self, delivered: Task) -> None:
        key = delivered.run, delivered.claim
        if key in self._held or key in self._past:
            return
        call = None
        if delivered.own_input and (call := self._runs.own_input(delivered)) is None:
            return  # the next renewal shows that it is not held, and it comes again whole
        attempt = self._held[key] = Attempt(delivered, call)
        if self.draining:
            self._report(attempt, Outcome(interrupted=False))
        elif self.running < self._concurrency:
            self._start(attempt)
        else:
            self._queued.append(attempt)

    def stop(self, stop: Stop) -> None:
        attempt = self._held.get((stop.run, stop.claim))
        if attempt is None:
            self._release((stop.run, stop.claim))
        elif stop.force or not attempt.task.options.shielded:
            self._drop(attempt)

    def hand_back(self, *, running: bool) -> None:
        """Give up what has not started and, with `running`, what has."""
        self.draining = True
        for attempt in list(self._held.values()):
            started = attempt.runner is not None
            if (running or not started) and self._interrupt(attempt):
                self._report(attempt, Outcome(interrupted=started, cut_off=started))

    def hand_back_repeatable(self) -> None:
        """Give up the running attempts that another worker can begin again."""
        for attempt in list(self._held.values()):
            if attempt.runner and not attempt.is_unrepeatable and self._interrupt(attempt):
                self._report(attempt, Outcome(interrupted=True, cut_off=True))

    def unrepeatable(self) -> list[Attempt]:
        """List those that must not be handed back. Another thread may call this."""
        return [attempt for attempt in list(self._held.values()) if attempt.is_unrepeatable]

    def close(self) -> None:
        self._queued.clear()
        for attempt in list(self._held.values()):
            self._interrupt(attempt)

    # One attempt

    def _start(self, attempt: Attempt) -> None:
        task, options = attempt.task, attempt.task.options
        attempt.began = attempt.beat_at = now = monotonic()
        end = now + (options.timeout or DEFAULT_TIMEOUT)
        if task.deadline and not options.shielded:
            if (left := task.deadline - self._clock.now()) <= 0:
                self._drop(attempt)
                return
            if now + left <= end:
                end = attempt.deadline = now + left
        attempt.info = ActivityInfo(
            task.name,
            task.idempotency_key,
            task.attempt,
            task.run_id,
            task.progress if task.HasField("progress") else None,
            partial(self._heartbeat, attempt),
            partial(self._sender_of, attempt),
            partial(self._meter_of, attempt),
        )
        if task.alone:
            _log.warning(TRYING_ALONE, run=task.run_id, activity=task.name)
        self.running += 1
        runner = attempt.runner = self._loop.create_task(
            self._run(attempt, end), name=task.name, context=self._context.copy()
        )
        self.runners.add(runner)
        runner.add_done_callback(self.runners.discard)
        self._watch(attempt, end)

    async def _run(self, attempt: Attempt, end: float) -> None:
        task = attempt.task
        current_activity.set(attempt.info)
        current_deadline.set(end)
        try:
            while monotonic() > self._leased_until or self._result_bytes > WORK_BYTES // 2:
                self._may_begin.clear()
                await self._may_begin.wait()
            if tracing.enabled():
                with tracing.attempt_span(task, partial(_used_by, attempt)):
                    result = await self._calls.run(task, attempt.call, self._until_leased)
            else:
                result = await self._calls.run(task, attempt.call, self._until_leased)
        except BaseException as error:  # users' code: even SystemExit must not stop the worker
            if self._end(attempt, "interrupted" if isinstance(error, Late) else "failed"):
                self._failed(attempt, error)
            return
        if self._end(attempt, "succeeded"):
            event = Event()
            event.kind, event.step, event.claim = KIND_RESULT, task.step, task.claim
            write(event.payload, result)
            if task.HasField("spent"):
                event.spent.CopyFrom(task.spent)
            for usage in attempt.meter.finish(interrupted=False) if attempt.meter else ():
                event.usage.append(usage)
                amounts.add(event.spent, usage)
            finished = event, partial(self._release, attempt.key), len(result)
            if len(result) >= LARGE:
                attempt.result_bytes = len(result)
                self._result_bytes += len(result)
            report = self._runs.report_alone if task.suspect else self._runs.finished
            if attempt.sender is None:
                report(task.run, finished)
            else:
                attempt.sender.finish(partial(report, task.run, finished))

    async def _until_leased(self) -> None:
        # A worker that was frozen must not begin what another has finished meanwhile.
        while monotonic() > self._leased_until:
            self._may_begin.clear()
            await self._may_begin.wait()

    def _failed(self, attempt: Attempt, error: BaseException) -> None:
        task = attempt.task
        if attempt.deadline is not None and monotonic() > attempt.deadline - _AT_THE_DEADLINE:
            self._release(attempt.key, accepted=False)
            return
        outcome = outcome_of(task, error)
        if attempt.meter is not None and attempt.meter.refusal and is_budget_refusal(error):
            needs, failure = attempt.meter.refusal
            outcome = Outcome(failure=failure, fatal=True, needs=needs)
        if not outcome.HasField("failure"):
            self._report(attempt, outcome)
            return
        # Not its message, which may quote a payload.
        _log.info(
            "an attempt failed",
            run=task.run_id,
            activity=task.name,
            attempt=task.attempt,
            error=outcome.failure.type,
        )
        self._report(attempt, outcome)

    def _heartbeat(self, attempt: Attempt, progress: bytes | None) -> None:
        attempt.beat_at = monotonic()
        if progress is not None and progress != attempt.progress:
            attempt.progress = attempt.unsent = progress
            self._progressed()

    def _sender_of(self, attempt: Attempt) -> ChunkSender:
        """Return the attempt's chunk sender, made at first use. Any thread may call this."""
        with self._sender_lock:
            if attempt.sender is None:
                refused = partial(self._drop, attempt)
                attempt.sender = ChunkSender(attempt.task, self._reporter, self._loop, refused)
                if attempt.ended:
                    attempt.sender.discard()
            return attempt.sender

    def _meter_of(self, attempt: Attempt) -> AttemptMeter:
        """Return the attempt's meter, made at first use. Any thread may call this."""
        with self._sender_lock:
            if attempt.meter is None:
                attempt.meter = AttemptMeter(attempt.task, self._meters)
                if attempt.ended:
                    attempt.meter.end()
            return attempt.meter

    def _watch(self, attempt: Attempt, end: float) -> None:
        task, now = attempt.task, monotonic()
        limit = task.options.heartbeat_timeout
        silent_at = attempt.beat_at + limit if limit else end
        if now < min(end, silent_at):
            delay = min(end, silent_at) - now + 0.001
            attempt.alarm = self._loop.call_later(delay, self._watch, attempt, end)
        elif attempt.deadline is not None and now >= end:
            self._drop(attempt)
        elif self._interrupt(attempt):
            timeout = describe(task.options.timeout or DEFAULT_TIMEOUT)
            message = f"{task.name} did not finish within its timeout of {timeout}"
            if now < end:
                message = f"{task.name} sent no heartbeat for {describe(limit)}"
            failure = Failure(type="TimeoutError", message=message)
            fatal = is_fatal(task, TimeoutError)
            self._report(attempt, Outcome(failure=failure, fatal=fatal, cut_off=True))

    def _end(self, attempt: Attempt, outcome: str) -> bool:
        """Mark an attempt as ended, and free its place. Returns False if it had ended already."""
        if attempt.ended:
            return False
        attempt.ended = True
        if attempt.alarm is not None:
            attempt.alarm.cancel()
        if attempt.runner is not None:
            self.running -= 1
            if self._metrics is not None:
                name = "(inline)" if attempt.task.HasField("inline") else attempt.task.name
                self._metrics.attempt_ended(name, outcome, monotonic() - attempt.began)
            while self._queued and self.running < self._concurrency and not self.draining:
                if not (following := self._queued.popleft()).ended:
                    self._start(following)
        return True

    def _interrupt(self, attempt: Attempt) -> bool:
        if not self._end(attempt, "interrupted"):
            return False
        if attempt.info is not None and attempt.runner is not None:
            attempt.info.cancelled = True
            attempt.runner.cancel()
        if attempt.sender is not None:
            attempt.sender.discard()
        if attempt.meter is not None:
            attempt.meter.end()
        return True

    def _drop(self, attempt: Attempt) -> None:
        """Stop an attempt without a report, because the server has ended it or will."""
        if self._interrupt(attempt):
            self._release(attempt.key)

    def _report(self, attempt: Attempt, outcome: Outcome) -> None:
        attempt.ended = True
        outcome.step, outcome.claim = attempt.task.step, attempt.task.claim
        if attempt.progress is not None:
            wire.set_text(outcome.progress, attempt.progress.decode())
        if attempt.meter is not None:
            outcome.usage.extend(attempt.meter.finish(interrupted=outcome.cut_off))
        report = Report(run=attempt.task.run, outcome=outcome)
        send = partial(self._reporter.send, report, partial(self._release, attempt.key))
        if attempt.sender is None:
            send()
        else:
            attempt.sender.finish(send)

    def _release(self, key: Key, accepted: bool = True) -> None:
        if (attempt := self._held.pop(key, None)) is not None:
            if attempt.meter is not None and not accepted:
                attempt.meter.send_again()
            # These refer back to it, and would leave its input to the cycle collector.
            attempt.info = attempt.runner = None
            if attempt.result_bytes:
                self._result_bytes -= attempt.result_bytes
                self._may_begin.set()
        self._past[key] = None
        if len(self._past) > _REMEMBERED:
            self._past.popitem(last=False)


def _used_by(attempt: Attempt) -> tuple[list[Usage], str]:
    meter = attempt.meter
    return ([], "") if meter is None else (meter.usage(), meter.provider)
