"""One run's code, suspended between inputs.

Live execution and replay are one path: feed an input, run the code until it waits, and take the
commands that it issued. Live, they are written to a turn. On replay, they are compared with one.
"""

import asyncio
import sys
from collections.abc import Callable, Iterable
from contextvars import Context
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from retoma._payloads.codec import Codec
from retoma._payloads.failures import failure_of
from retoma._payloads.wire import payload_of
from retoma._replay.cancelling import cancel
from retoma._replay.commands import LARGEST_TURN, Commands
from retoma._replay.draws import Dice
from retoma._replay.forking import Inheritance
from retoma._replay.loop.event_loop import WorkflowFault, WorkflowLoop
from retoma._replay.loop.frames import calling_frames, format_user_frames
from retoma._replay.mailbox import Mailbox
from retoma._replay.reading import read_input
from retoma._replay.reads import Reads
from retoma._replay.refusals import at_definition, last_line
from retoma._replay.scopes import Scope
from retoma._replay.script import Mismatch, Script
from retoma._replay.served import Served
from retoma._replay.transcript import Transcript
from retoma._replay.waits import Waits
from retoma._shared.errors import InvalidPayload, QueryFailed
from retoma.v1 import history_pb2 as history
from retoma.v1.history_pb2 import Event, Record, Start
from retoma.v1.worker_service_pb2 import Turn

if TYPE_CHECKING:
    from retoma._authoring.workflows import Workflow

# The newest rules that this SDK can replay by.
SEMANTICS = 2


class Instance:
    """Feeds a run's inputs to its code, and holds what that code waits for."""

    def __init__(
        self, workflow: "Workflow[..., Any]", key: bytes, start: Start, served: Served | None = None
    ) -> None:
        self.served = served
        self.workflow = workflow
        self.key = key
        self.start = start
        self.loop = WorkflowLoop(self)
        self.mailbox: Mailbox = Mailbox(self)
        self.reads: Reads = Reads(self)
        self.commands: Commands = Commands(self)
        self.steps: int = 0
        self.turns = self.consumed = 0
        # The code's clock, and the time of the turn. They differ only while a fork catches up.
        self.now = self._began = 0.0
        self.turn_at: float = 0.0
        self.deadline = start.deadline
        self.cancelled = self.ended = False
        # Its turns will never be reported, so they log nothing.
        self.silent = False
        self.pending: dict[int, asyncio.Future[Event]] = {}
        self.starting: dict[int, asyncio.Future[Event]] = {}
        self.closures: dict[int, tuple[Callable[[], Any], Codec, Context]] = {}
        self.conditions: list[tuple[Callable[[], object], asyncio.Future[Any], str, float]] = []
        self.scopes: list[Scope] = []
        self.queries: dict[str, tuple[Codec, Callable[[], Any]]] = {}
        # The tokens of this run's open hooks, and those that other runs are known to own.
        self.tokens: set[str] = set()
        self.taken: dict[str, str] = {}
        # What this instance saw and did, if it is to be checked against a second one.
        self.transcript: Transcript | None = None
        self._context = Context()
        self.main: asyncio.Task[Any] | None = None
        self._timers: dict[int, Callable[[], None]] = {}
        # Withdrawn steps whose attempts the code still waits out.
        self._shielded: set[int] = set()
        self._patches: dict[str, bool] = {}
        # Made at the first draw. `_draws` is its digest as the last record that has one has it.
        self.dice: Dice | None = None
        self._draws = b""
        self.waits = Waits(self)
        self._warned: set[str] = set()
        forked = start.HasField("fork")
        self.reused: dict[int, Event] = (
            {e.step: e for e in start.fork.reused if e.step} if forked else {}
        )
        self.inheritance = Inheritance(self) if forked and start.fork.step else None
        # Exactly one of these is set while the code runs, unless it answers a query.
        self.turn: Turn | None = None
        self.script: Script | None = None
        self._follow(start.semantics)

    @property
    def replaying(self) -> bool:
        return self.turn is None or self.silent or self.catching_up

    @property
    def catching_up(self) -> bool:
        return self.steps + 1 < self.start.fork.step

    # Turns

    def take_turn(
        self, turn: Turn, at: float, inputs: Iterable[Event], results: Iterable[Event] = ()
    ) -> list[Event]:
        """Feed inputs from the inbox, then results, and write what happens into `turn`.

        Returns the results that nothing waited for. Raises `WorkflowFault` if the run is blocked.
        """
        record = turn.record
        self._begin_turn(max(at, self.turn_at))
        record.at, record.turn = self.turn_at, self.turns
        self.turn, self.commands.turn_bytes = turn, 0
        unused = []
        try:
            self.reads.add_late()
            if self.main is None:
                started = record.events.add(kind=history.KIND_STARTED)
                if not self.start.HasField("fork"):  # which keeps the rules of its source
                    started.semantics = SEMANTICS
                self._feed(started)
            for event in inputs:
                if not self.ended:
                    stub = record.events.add(kind=event.kind, number=event.number)
                    if event.kind == history.KIND_CANCEL:
                        stub.seconds = self.workflow._cleanup
                    self._feed(event, stub.seconds)
            for event in results:
                if self.ended or event.step not in self.pending:
                    unused.append(event)
                else:
                    record.events.append(event)
                    self._feed(event)
        finally:
            self.turn, self.taken = None, {}
        if self.dice is not None and self.dice.digest != self._draws:
            record.draws = self._draws = self.dice.digest
            if self.transcript is not None:
                self.transcript[-1].draws = record.draws
        self.waits.report(turn)
        if self.ended and turn.unread:
            self.reads.carry(turn.unread)
        return unused

    def replay(self, record: Record, *, strict: bool = False) -> None:
        """Raises `WorkflowFault` if the code does not do what the record says that it did.

        Raises `Reread` if the history must be replayed again, by another instance.
        """
        if not record.turn:
            return
        self._begin_turn(record.at)
        traced = bool(record.reads) and self.reads.learn(record.reads, self.turns)
        events = record.events[:]
        script = self.script = Script(events, strict, self._warned)
        try:
            fed = None
            for event in events:
                kind = event.kind
                if kind < history.KIND_ACTIVITY:
                    if fed is not None:
                        self._replay_input(fed, script)
                    fed = event
                elif kind <= history.KIND_CONTINUE:
                    script.expected.append(event)
                elif kind == history.KIND_WITHDRAW:
                    script.withdrawn.append(event.step)
                elif kind == history.KIND_PATCH:
                    self._patches[event.name] = True
                elif kind == history.KIND_REJECTED and not traced:
                    script.rejections.append(event)
            if fed is not None:
                self._replay_input(fed, script)
            for step in script.withdrawn:
                if step in self._timers or (step in self.pending and step not in self._shielded):
                    self.block(script.mismatch(step, "the end of its wait", "nothing"))
            if record.draws:
                if self.dice is None or self.dice.digest != record.draws:
                    self.block(script.other_draws(self.steps))
                self._draws = record.draws
        finally:
            self.script = None
        self.waits.replayed()

    def close(self) -> None:
        self.loop.seal_and_close()

    def _follow(self, semantics: int) -> None:
        if semantics > SEMANTICS:
            raise WorkflowFault(
                f"This history follows version {semantics} of the replay rules, and this "
                f"SDK knows them up to {SEMANTICS}. Upgrade the worker."
            )
        self.semantics = semantics

    def _begin_turn(self, at: float) -> None:
        self.turns += 1
        self.turn_at = at
        if self.transcript is not None:
            self.transcript.append(Record(at=at, turn=self.turns))

    def block(self, mismatch: Mismatch, stack: str = "") -> NoReturn:
        """Block the run, and name the line of `stack`, or else the line where the code waits."""
        stack = stack or self.loop.stack()
        where = f" ({line})" if (line := last_line(stack)) else ""
        message = f"{mismatch.problem[:-1]}{where}. {mismatch.remedy}"
        self.loop.fail(WorkflowFault(message, stack + mismatch.values))

    def where(self) -> str:
        """Format the user's frames that led here, or else those where the code waits."""
        return format_user_frames(calling_frames(sys._getframe())) or self.loop.stack()

    def _replay_input(self, event: Event, script: Script) -> None:
        script.fed = event
        self._feed(event, event.seconds)
        if script.rejections and not self.ended:
            self.block(script.not_rejected(script.rejections[0].name))
        if script.expected:
            self.commands.require_all_issued()

    # Inputs

    def _feed(self, event: Event, cleanup: float = 0.0) -> None:
        self.consumed = event.number or self.consumed
        if self.transcript is not None:
            self.transcript.add_input(event, cleanup)
        if self.inheritance is None:
            self._deliver(event, cleanup)
        else:
            for ready in self.inheritance.release(event):
                if not self.ended:
                    self._deliver(ready, cleanup)

    def _deliver(self, event: Event, cleanup: float) -> None:
        kind = event.kind
        if (at := event.at if event.inherited else self.turn_at) > self.now:
            self.now = at
        if kind == history.KIND_RESULT:
            _resolve(self.pending.pop(event.step, None), event)
            if self.starting:
                _resolve(self.starting.get(event.step), event)
        elif kind == history.KIND_TIMER_FIRED:
            if (fire := self._timers.pop(event.step, None)) is not None:
                fire()
        elif kind == history.KIND_SIGNAL:
            self.loop.call_soon(self.mailbox.deliver, event, context=self._context)
        elif kind == history.KIND_STARTED:
            self._follow(max(event.semantics, self.semantics))
            self.now = self._began = self.start.fork.started_at or self.turn_at
            self.main = self.loop.create_task(self._run(), context=Context())
        elif kind == history.KIND_CHILD_STARTED:
            _resolve(self.starting.get(event.step), event)
        elif kind == history.KIND_CANCEL:
            cancel(self, event, cleanup)
        self.settle()

    def settle(self) -> None:
        """Run the code until all of it waits, or it ends."""
        main = self.main
        if self.ended or main is None:
            return
        try:
            self.loop.drain()
            while self.conditions and not main.done() and not self.ended:
                woken: list[bool] = []
                self.loop.call_soon(self._wake_a_condition, woken, context=self._context)
                self.loop.drain()
                if not woken:
                    break
            if self.commands.turn_bytes > LARGEST_TURN:
                self.commands.give_up_turn()
            elif main.done() and not self.ended:
                result = main.result()
                self.commands.end(history.KIND_COMPLETE, payload=payload_of(result))
        except (Exception, asyncio.CancelledError, BaseExceptionGroup) as error:
            if not self.ended:
                self.commands.end(history.KIND_FAIL, failure=failure_of(error))

    def _wake_a_condition(self, woken: list[bool]) -> None:
        # One at a time, so that a predicate still holds when its waiter goes on.
        for predicate, future, _, _ in self.conditions:
            if future.done():
                continue
            try:
                if not predicate():
                    continue
                future.set_result(True)
            except Exception as error:
                future.set_exception(error)
            woken.append(True)
            return

    async def _run(self) -> bytes:
        workflow = self.workflow
        args, kwargs = read_input(self)
        value = await workflow.fn(*args, **kwargs)
        if self.cancelled:
            return b"null"
        try:
            return workflow._signature.result.encode(value, workflow._result)
        except InvalidPayload as error:
            raise at_definition(error, workflow.fn) from None

    # What the code calls

    def expect(self, step: int) -> "asyncio.Future[Event]":
        future = self.pending[step] = self.loop.create_future()
        return future

    def withdraw(self, step: int, *, keep_waiting: bool = False) -> None:
        """The code no longer wants a step."""
        if step not in self.pending:
            return
        if keep_waiting:
            self._shielded.add(step)
        else:
            del self.pending[step]
        self.mark(kind=history.KIND_WITHDRAW, step=step)

    def start_timer(
        self, delay: float, fire: Callable[[], None], name: str = ""
    ) -> Callable[[], None]:
        step = self.commands.issue(history.KIND_TIMER, name, seconds=delay)
        self._timers[step] = fire
        return partial(self._cancel_timer, step)

    def elapsed(self) -> float:
        return self.now - self._began

    def patched(self, name: str) -> bool:
        if name not in self._patches:
            self.check_may_act()
            fork = self.start.fork
            inherited = any(not event.step and event.name == name for event in fork.reused)
            self._patches[name] = self.turn is not None and (inherited or not self.catching_up)
            if self._patches[name]:
                self.mark(kind=history.KIND_PATCH, name=name)
        if self._patches[name] and self.transcript is not None:
            self.transcript[-1].events.add(kind=history.KIND_PATCH, name=name)
        return self._patches[name]

    def random(self) -> Dice:
        self.check_may_act()
        if self.dice is None:
            self.dice = Dice(self)
        return self.dice

    def check_may_act(self) -> None:
        if self.turn is None and self.script is None:
            raise QueryFailed("a query's handler may only read: it cannot start steps or draw lots")
        if self.ended:
            raise GeneratorExit  # a task that runs on after continue_as_new

    def _cancel_timer(self, step: int) -> None:
        if self._timers.pop(step, None) is not None:
            self.mark(kind=history.KIND_WITHDRAW, step=step)

    def mark(self, **fields: Any) -> None:
        if self.turn is not None and not self.ended:
            self.turn.record.events.add(**fields)


def _resolve(future: "asyncio.Future[Event] | None", event: Event) -> None:
    if future is not None and not future.done():
        future.set_result(event)
