"""Keeps a bounded cache of the runs that a worker holds, and takes their turns."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from contextlib import asynccontextmanager
from functools import partial
from itertools import islice
from typing import Any

import structlog

from retoma._client import tracing
from retoma._payloads.failures import clip, failure_of
from retoma._payloads.signature import Call
from retoma._replay.checks import check_repeatable
from retoma._replay.instance import Instance
from retoma._replay.loop.event_loop import WorkflowFault
from retoma._replay.turns import take_turn
from retoma._shared.clock import Clock
from retoma._shared.errors import RetomaError, RunNotFound
from retoma._shared.protocol import WITH_BUDGETS, WITH_STEP_INPUTS
from retoma._shared.sizes import LARGE
from retoma._worker.cache import Garbage, IdleRuns, Weight
from retoma._worker.metrics import WorkerMetrics
from retoma._worker.replaying import Replayer
from retoma._worker.reporter import Done, Reporter
from retoma._worker.stand_ins import result_alone
from retoma.v1.history_pb2 import Event, Failure
from retoma.v1.worker_service_pb2 import Activation, Report, Task

_log = structlog.get_logger("retoma.worker")

TRYING_ALONE = "workers have died with this work in hand, so it is being tried alone"

_PIGGYBACKED_BYTES = 16 * 1024 * 1024
# So many turns are reported before the next are taken, so that the server works meanwhile.
_TURNS_AT_ONCE = 64

# A finished attempt's result, what to call once the server has answered for it, and its size.
Result = tuple[Event, Done, int]


def fault_failure(fault: BaseException) -> Failure:
    if not isinstance(fault, WorkflowFault):
        return failure_of(fault)
    message, stack = clip(fault.message, 8000), clip(fault.stack, 16000)
    return Failure(type="Blocked", message=message, traceback=stack)


class _Slot:
    """Holds one cached run: its instance, its claim and the inputs that wait for its next turn."""

    def __init__(self, key: bytes) -> None:
        self.key = key
        # For the log. A 0.1.0 server does not send it.
        self.run_id = ""
        self.instance: Instance | None = None
        self.claim = self.first_record = self.committed_steps = 0
        self.activation: Activation | None = None
        self.results: list[Result] = []
        # History is being replayed, or a turn awaits its receipt.
        self.busy = False
        # That work answers an activation, so the server need not send it again.
        self.answering = False
        # Inline steps that are running on this instance's closures.
        self.users = 0
        self.weight = Weight()
        self.span: tracing.RunSpan | None = None


class Runs:
    """Takes and reports the turns of a worker's runs, and evicts those that have idled longest."""

    def __init__(
        self,
        replayer: Replayer,
        reporter: Reporter,
        clock: Clock,
        spawn: Callable[[Coroutine[Any, Any, None]], None],
        cache_size: int,
        cache_bytes: int,
        build: str,
        metrics: WorkerMetrics | None,
        *,
        protocol: int,
    ) -> None:
        # The revision that the server speaks.
        self._protocol = protocol
        # The large inputs of the turns that await their receipts, by run and step.
        self._own_inputs: dict[bytes, dict[int, Call]] = {}
        self._metrics = metrics
        self._replayer = replayer
        self._reporter = reporter
        self._clock = clock
        self._spawn = spawn
        self._cache_size = cache_size
        self._build = build
        self._slots: dict[bytes, _Slot] = {}
        self._idle = IdleRuns(cache_size, cache_bytes)
        self._garbage = Garbage()
        self._scheduled: dict[bytes, _Slot] = {}
        self._borrowed: dict[tuple[bytes, int], tuple[asyncio.Task[Instance], list[None]]] = {}

    def __len__(self) -> int:
        return len(self._slots)

    @property
    def idle(self) -> bool:
        return len(self._idle) == len(self._slots)

    @property
    def holds_results(self) -> bool:
        return any(slot.results for slot in self._slots.values())

    def answering(self) -> list[bytes]:
        """List the runs whose activations are being answered. Any thread may call this."""
        return [s.key for s in list(self._slots.values()) if s.answering or s.activation]

    def activate(self, activation: Activation) -> None:
        key = activation.run
        if (slot := self._slots.get(key)) is None:
            slot = self._slots[key] = _Slot(key)
            slot.run_id = activation.run_id or activation.start.id
        if activation.alone:
            _log.warning(TRYING_ALONE, run=slot.run_id)
        if slot.activation is None or _age(activation) >= _age(slot.activation):
            slot.activation = activation
        self._schedule(slot)

    def finished(self, key: bytes, result: Result) -> None:
        """Piggyback a result on the run's next turn, or report it alone if it is not cached."""
        slot = self._slots.get(key)
        if slot is None or slot.instance is None:
            self.report_alone(key, result)
        else:
            slot.results.append(result)
            self._schedule(slot)

    def own_input(self, task: Task) -> Call | None:
        """Return the input that the server has left out of a task, if it is still here."""
        return self._own_inputs.get(task.run, {}).get(task.step)

    def close(self) -> None:
        slots, self._slots = self._slots, {}
        self._idle.clear()
        self._scheduled.clear()
        for slot in slots.values():
            if slot.instance is not None:
                slot.instance.close()

    # Turns

    def _schedule(self, slot: _Slot) -> None:
        if not self._scheduled:
            asyncio.get_running_loop().call_soon(self._advance_all)
        self._idle.discard(slot.key)
        self._scheduled[slot.key] = slot

    def _advance_all(self) -> None:
        scheduled = self._scheduled
        if len(scheduled) > _TURNS_AT_ONCE:
            slots = [scheduled.pop(key) for key in list(islice(scheduled, _TURNS_AT_ONCE))]
            asyncio.get_running_loop().call_soon(self._advance_all)
        else:
            slots, self._scheduled = list(scheduled.values()), {}
        for slot in slots:
            if not slot.busy:
                self._advance(slot)
        for key in self._idle.surplus():
            if key in self._slots:
                self._forget(self._slots[key])

    def _advance(self, slot: _Slot) -> None:
        activation, slot.activation = slot.activation, None
        if activation is not None and activation.claim < slot.claim:
            activation = None
        try:
            if activation is not None and not self._adopt(slot, activation):
                return
            if (instance := slot.instance) is None:
                self._forget(slot)
                return
            inputs = []
            if activation is not None:
                inputs = [event for event in activation.inputs if event.number > instance.consumed]
                instance.taken = dict(activation.taken) if activation.taken else {}
            if inputs or slot.results or not instance.turns:
                ticket = activation.ticket if activation is not None else 0
                self._take_turn(slot, instance, inputs, ticket)
            elif not slot.users:
                self._idle.add(slot.key, slot.weight.size)
        except (WorkflowFault, Exception) as fault:
            self._block(slot, fault)

    def _adopt(self, slot: _Slot, activation: Activation) -> bool:
        """Make the instance fit the activation. Returns False if it must be replayed first."""
        instance, same_claim = slot.instance, activation.claim == slot.claim
        slot.claim = activation.claim
        if (
            instance is not None
            and slot.first_record == activation.first_record
            # Under the same claim, the activation may have crossed this worker's later turns.
            and (
                instance.turns == activation.turns
                or (same_claim and instance.turns > activation.turns)
            )
        ):
            return True
        self._discard(slot)
        slot.first_record = activation.first_record
        if not activation.turns and activation.HasField("start"):
            slot.instance = self._replayer.fresh(slot.key, activation.start)
            slot.weight = Weight(unweighed=activation.start.ByteSize())
            return True
        slot.busy = slot.answering = True
        slot.activation = activation
        self._spawn(self._rebuild(slot, activation))
        return False

    async def _rebuild(self, slot: _Slot, activation: Activation) -> None:
        if self._metrics is not None:
            self._metrics.replays.inc()
        try:
            slot.instance = await self._replayer.rebuild(activation)
            slot.committed_steps = slot.instance.steps
            slot.weight.update(slot.instance, slot.instance.replayed_bytes)
        except RunNotFound as error:  # if the run itself is gone, the server refuses this report
            self._block(slot, WorkflowFault(f"The run cannot be replayed: {error}."))
            return
        except RetomaError as error:
            _log.warning("a history could not be read", run=slot.run_id, reason=str(error))
            slot.activation = None  # the server sends it again if it still stands
        except (WorkflowFault, Exception) as fault:
            self._block(slot, fault)
            return
        slot.busy = slot.answering = False
        self._schedule(slot)

    def _take_turn(self, slot: _Slot, instance: Instance, inputs: list[Event], ticket: int) -> None:
        report = Report()
        turn = report.turn
        report.run, turn.claim = slot.key, slot.claim
        if ticket:
            turn.ticket = ticket
        if not instance.turns:
            if instance.workflow._pinned:
                turn.build = self._build
            if tracing.enabled():
                slot.span = tracing.RunSpan(instance.start, turn)
        count = len(slot.results) if len(slot.results) < 2 else _fitting(slot.results)
        piggybacked = slot.results[:count]
        slot.answering = bool(inputs) or not instance.turns
        unused = [event for event, _, _ in piggybacked]
        size = sum([size for _, _, size in piggybacked])
        if slot.answering or not instance.pending.keys().isdisjoint([e.step for e in unused]):
            step_inputs = instance.commands.inputs
            step_inputs.enabled = self._protocol >= WITH_STEP_INPUTS
            unused = take_turn(instance, turn, self._clock.now(), inputs, unused)
            if step_inputs.sent:
                self._own_inputs[slot.key], step_inputs.sent = step_inputs.sent, {}
            check_repeatable(instance)
            if self._protocol < WITH_BUDGETS:
                _require_no_budget(turn.record.events)
            size += instance.commands.turn_bytes
            slot.weight.update(instance, size + sum([event.ByteSize() for event in inputs]))
            if slot.weight.size >= LARGE:
                turn.held_bytes = slot.weight.size
        del slot.results[:count]
        if unused:
            late = {event.step for event in unused}
            for result in piggybacked:
                if result[0].step in late:
                    self.report_alone(slot.key, result)
            piggybacked = [result for result in piggybacked if result[0].step not in late]
        if turn.record.turn:
            slot.busy = True
            self._reporter.send(report, partial(self._turn_done, slot, piggybacked))
        else:
            self._schedule(slot)

    def _turn_done(self, slot: _Slot, piggybacked: list[Result], accepted: bool) -> None:
        slot.busy = slot.answering = False
        if (sent := self._own_inputs.get(slot.key)) is not None:
            # The tasks that come with this receipt are accepted first.
            asyncio.get_running_loop().call_soon(self._drop_own_inputs, slot.key, sent)
        if slot.span is not None:
            slot.span.finish(accepted)
            slot.span = None
        if self._metrics is not None:
            self._metrics.turn_ended(accepted)
        for _, done, _ in piggybacked:
            done(accepted)
        instance = slot.instance
        if accepted and instance is not None and not instance.ended:
            slot.committed_steps = instance.steps
            if not self._cache_size:
                self._discard(slot)
        else:
            self._discard(slot)
            slot.claim += 1  # whatever was sent under the old claim is void
        self._schedule(slot)

    def _drop_own_inputs(self, key: bytes, sent: dict[int, Call]) -> None:
        if self._own_inputs.get(key) is sent:
            del self._own_inputs[key]

    def _block(self, slot: _Slot, fault: BaseException) -> None:
        failure = fault_failure(fault)
        reason = clip(fault.for_log, 8000) if isinstance(fault, WorkflowFault) else failure.message
        _log.warning("a run is blocked", run=slot.run_id or slot.key.hex(), reason=reason)
        self._discard(slot)
        report = Report(run=slot.key)
        report.turn.claim = slot.claim
        report.turn.blocked.CopyFrom(failure)
        slot.busy = slot.answering = True
        self._reporter.send(report, partial(self._turn_done, slot, []))

    def _discard(self, slot: _Slot) -> None:
        instance, slot.instance = slot.instance, None
        if instance is not None and not instance.ended:
            self._garbage.add(slot.weight.size)
        slot.committed_steps, slot.weight = 0, Weight()
        results, slot.results = slot.results, []
        for result in results:
            self.report_alone(slot.key, result)
        if instance is not None:
            instance.close()

    def _forget(self, slot: _Slot) -> None:
        self._discard(slot)
        if self._slots.get(slot.key) is slot:
            del self._slots[slot.key]

    def report_alone(self, key: bytes, result: Result) -> None:
        event, done, _ = result
        self._reporter.send(result_alone(key, event), done)

    # Lending a run's code to inline steps and queries

    @asynccontextmanager
    async def with_closure(self, where: Activation, step: int) -> AsyncIterator[Instance]:
        """Lend an instance that has issued this inline step, and keep it open for the block."""
        slot = self._slots.get(where.run)
        if (
            slot is not None
            and slot.instance is not None
            and slot.first_record == where.first_record
            and step <= slot.committed_steps
            and step in slot.instance.closures
        ):
            slot.users += 1
            self._idle.discard(slot.key)
            try:
                yield slot.instance
            finally:
                slot.users -= 1
                if self._slots.get(slot.key) is slot:
                    self._schedule(slot)
            return
        # Parallel steps of a cold run share one replay.
        key = where.run, where.records
        if key not in self._borrowed:
            self._borrowed[key] = asyncio.create_task(self._replayer.rebuild(where)), []
        replay, users = self._borrowed[key]
        users.append(None)
        try:
            yield await asyncio.shield(replay)
        finally:
            users.pop()
            if not users:
                del self._borrowed[key]
                if not replay.cancel() and not replay.cancelled() and not replay.exception():
                    replay.result().close()

    def settled_instance(self, where: Activation) -> Instance | None:
        """Return the cached instance, if it is all committed and has seen all that `where` has."""
        slot = self._slots.get(where.run)
        if slot is None or slot.busy or slot.first_record != where.first_record:
            return None
        instance = slot.instance
        seen = where.inputs[-1].number if where.inputs else 0
        if instance is None or instance.turns < where.turns or instance.consumed < seen:
            return None
        return instance

    def warm_instance(self, where: Activation) -> Instance | None:
        """Return the run's code if this worker has it in memory, however far it has got."""
        slot = self._slots.get(where.run)
        return slot.instance if slot and slot.first_record == where.first_record else None

    def evict(self, instance: Instance) -> None:
        """Throw away a settled instance that can no longer be trusted. Its next turn replays."""
        if (slot := self._slots.get(instance.key)) is not None and slot.instance is instance:
            self._discard(slot)
            self._schedule(slot)

    def is_active(self, key: bytes) -> bool:
        slot = self._slots.get(key)
        return slot is not None and (slot.busy or key in self._scheduled)


def _require_no_budget(events: Iterable[Event]) -> None:
    if any(event.budgets or event.options.HasField("budget") for event in events):
        raise WorkflowFault("The server is too old for budgets. Upgrade it, and the run goes on.")


def _age(activation: Activation) -> tuple[int, int]:
    return activation.claim, activation.inputs[-1].number if activation.inputs else 0


def _fitting(results: list[Result]) -> int:
    size = 0
    for count, result in enumerate(results, 1):
        if (size := size + result[2]) > _PIGGYBACKED_BYTES:
            return count
    return len(results)
