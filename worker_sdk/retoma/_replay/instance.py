"""One run's code, suspended between inputs.

Live execution and replay are one path: feed an input, run the code until it waits, and take the
commands that it issued. Live, they are written to a turn. On replay, they are compared with one.
"""

import asyncio
import sys
from collections.abc import Callable, Iterable
from contextvars import Context
from functools import partial
from hashlib import blake2b
from random import Random
from typing import TYPE_CHECKING, Any, NoReturn

from retoma._errors import LimitExceeded, QueryFailed
from retoma._failures import clip, failure_of
from retoma._payloads import Codec
from retoma._replay.cancelling import cancel
from retoma._replay.forking import Inheritance
from retoma._replay.loop import WorkflowFault, WorkflowLoop
from retoma._replay.loop_frames import calling_frames, format_user_frames
from retoma._replay.mailbox import Mailbox
from retoma._replay.scopes import Scope, current_scope, tightest_scope
from retoma._replay.script import Mismatch, Script, command_text
from retoma._replay.waits import Waits
from retoma._wire import body_of, pack, payload_of
from retoma.v1 import history_pb2 as history
from retoma.v1.history_pb2 import Chunk, Event, Failure, Kind, Options, Record, Start
from retoma.v1.worker_service_pb2 import Turn

if TYPE_CHECKING:
    from retoma._workflows import Workflow

# The newest rules that this SDK can replay by.
SEMANTICS = 2
LARGEST_TURN = 128 * 1024 * 1024

_PREVIEW_BYTES = 120
_KEYED = (history.KIND_ACTIVITY, history.KIND_INLINE, history.KIND_CHILD)


class Instance:
    def __init__(self, workflow: "Workflow[..., Any]", key: bytes, start: Start) -> None:
        self.workflow = workflow
        self.key = key
        self.start = start
        self.loop = WorkflowLoop(self)
        self.mailbox = Mailbox(self)
        self.turns = self.steps = self.consumed = 0
        # The code's clock, and the time of the turn. They differ only while a fork catches up.
        self.now = self.turn_at = self._began = 0.0
        self.deadline = start.deadline
        self.cancelled = self.ended = False
        # Its turns will never be reported, so they log nothing.
        self.silent = False
        self.pending: dict[int, asyncio.Future[Event]] = {}
        self.starting: dict[int, asyncio.Future[Event]] = {}
        self.closures: dict[int, tuple[Callable[[], Any], Codec]] = {}
        self.conditions: list[tuple[Callable[[], object], asyncio.Future[Any], str, float]] = []
        self.scopes: list[Scope] = []
        self.queries: dict[str, tuple[Codec, Callable[[], Any]]] = {}
        # The tokens of this run's open hooks, and those that other runs are known to own.
        self.tokens: set[str] = set()
        self.taken: dict[str, str] = {}
        # What this instance saw and did, if it is to be checked against a second one.
        self.transcript: list[Record] | None = None
        self._context = Context()
        self.main: asyncio.Task[Any] | None = None
        self._timers: dict[int, Callable[[], None]] = {}
        # Withdrawn steps whose attempts the code still waits out.
        self._shielded: set[int] = set()
        self._occurrences: dict[tuple[str, bytes], int] = {}
        self._patches: dict[str, bool] = {}
        self._random: Random | None = None
        self.waits = Waits(self)
        self._warned: set[str] = set()
        forked = start.HasField("fork")
        self.reused = {e.step: e for e in start.fork.reused if e.step} if forked else {}
        self._inheritance = Inheritance(self) if forked and start.fork.step else None
        # Exactly one of these is set while the code runs, unless it answers a query.
        self._turn: Turn | None = None
        self._script: Script | None = None
        self._recorded: Event | None = None
        self._turn_bytes = 0
        self._follow(start.semantics)

    @property
    def replaying(self) -> bool:
        return self._turn is None or self.silent or self._catching_up

    @property
    def _catching_up(self) -> bool:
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
        self._turn, self._turn_bytes = turn, 0
        unused = []
        try:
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
            self._turn, self.taken = None, {}
        self.waits.report(turn)
        return unused

    def replay(self, record: Record, *, strict: bool = False) -> None:
        """Raises `WorkflowFault` if the code does not do what the record says that it did."""
        if not record.turn:
            return
        self._begin_turn(record.at)
        events = record.events[:]
        script = self._script = Script(events, strict, self._warned)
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
            if fed is not None:
                self._replay_input(fed, script)
            for step in script.withdrawn:
                if step in self._timers or (step in self.pending and step not in self._shielded):
                    self._block(script.mismatch(step, "the end of its wait", "nothing"))
        finally:
            self._script = None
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

    def _replay_input(self, event: Event, script: Script) -> None:
        self._feed(event, event.seconds)
        if script.expected:
            missing = script.expected[0]
            recorded = command_text(missing.kind, missing.name)
            self._block(script.mismatch(self.steps + 1, recorded, "nothing, and waits"))

    def _block(self, mismatch: Mismatch, stack: str = "") -> NoReturn:
        problem, remedy = mismatch.args
        stack = stack or self.loop.stack()
        lines = [line.strip() for line in stack.splitlines() if line.lstrip().startswith("File ")]
        where = f" ({lines[-1]})" if lines else ""
        self.loop.fail(WorkflowFault(f"{problem[:-1]}{where}. {remedy}", stack))

    # Inputs

    def _feed(self, event: Event, cleanup: float = 0.0) -> None:
        self.consumed = event.number or self.consumed
        if self.transcript is not None:
            self.transcript[-1].events.append(event)
            if event.kind == history.KIND_CANCEL:
                self.transcript[-1].events[-1].seconds = cleanup
        if self._inheritance is None:
            self._deliver(event, cleanup)
        else:
            for ready in self._inheritance.release(event):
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
            if self._turn_bytes > LARGEST_TURN:
                self._give_up_turn()
            elif main.done() and not self.ended:
                result = main.result()
                self.end(history.KIND_COMPLETE, payload=payload_of(result))
        except (Exception, asyncio.CancelledError, BaseExceptionGroup) as error:
            if not self.ended:
                self.end(history.KIND_FAIL, failure=failure_of(error))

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
        signature = self.workflow._signature
        args, kwargs = signature.decode_args([body_of(payload) for payload in self.start.args[:]])
        value = await self.workflow.fn(*args, **kwargs)
        return b"null" if self.cancelled else signature.result.encode(value, self.workflow._result)

    def _give_up_turn(self) -> None:
        assert self._turn is not None
        error = LimitExceeded(
            f"one turn's commands have {self._turn_bytes:,} bytes of input, and the limit is "
            f"{LARGEST_TURN:,}: start them in batches, or pass references"
        )
        for event in self._turn.record.events:
            if history.KIND_ACTIVITY <= event.kind < history.KIND_COMPLETE:
                event.failure.type = "LimitExceeded"
        self.end(history.KIND_FAIL, failure=failure_of(error))

    # Commands

    def issue(
        self,
        kind: "Kind.ValueType",
        name: str,
        arguments: list[bytes] | None = None,
        options: Options | None = None,
        **fields: Any,
    ) -> int:
        """Begin a step, and return its number."""
        self.check_may_act()
        step = self.steps + 1
        joined = b",".join(arguments) if arguments else b""
        digest = _digest(joined) if arguments else b""
        if self._script is not None:
            digest = self._match(step, kind, name, digest, fields.get("seconds")).digest
        self.steps = step
        occurrence = 0
        if kind in _KEYED:
            occurrence = self._occurrences.get((name, digest), 0)
            self._occurrences[name, digest] = occurrence + 1
        if self.transcript is not None:
            self._transcribe(kind, name, joined if arguments else None, fields)
        if (turn := self._turn) is None:
            return step
        event = turn.record.events.add(**fields)
        event.kind, event.step, event.name, event.digest = kind, step, name, digest
        if options is not None:
            event.options.CopyFrom(options)
        if occurrence:
            event.occurrence = occurrence
        if joined:
            event.preview = joined[:_PREVIEW_BYTES].decode(errors="ignore") + (
                "…" if len(joined) > _PREVIEW_BYTES else ""
            )
        if arguments is not None:
            self._turn_bytes += len(joined)
            turn.arguments.append(pack(arguments) if self._turn_bytes <= LARGEST_TURN else b"")
        if current_scope.get() and kind != history.KIND_TIMER and (scope := tightest_scope()):
            event.scope = scope.step
        if self.reused and (reused := self.reused.get(step)) is not None:
            self._inherit(event, reused)
        return step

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
        step = self.issue(history.KIND_TIMER, name, seconds=delay)
        self._timers[step] = fire
        return partial(self._cancel_timer, step)

    def elapsed(self) -> float:
        return self.now - self._began

    def end(
        self, kind: "Kind.ValueType", arguments: list[bytes] | None = None, **fields: Any
    ) -> None:
        self.mailbox.before_ending(kind)
        self.ended = True
        result = fields["payload"].json.encode() if "payload" in fields else None
        if (script := self._script) is not None:
            digest = _digest(result) if script.strict and result else b""
            self._match(self.steps + 1, kind, "", digest, None, fields.get("failure"))
        if self.transcript is not None:
            self._transcribe(kind, "", result, {})
        if self._turn is not None:
            self._turn.record.events.add(kind=kind, **fields)
            if arguments is not None:
                self._turn.arguments.append(pack(arguments))

    def refusal_of_last(self, live: Failure | None) -> Failure | None:
        """Why the command just issued failed at once, if it did. History overrides the present."""
        if self._script is None or self._recorded is None:
            return live
        refusal = self._recorded.failure if self._recorded.HasField("failure") else None
        if self.transcript is not None and refusal is not None:
            self.transcript[-1].events[-1].failure.CopyFrom(refusal)
        return refusal

    def patched(self, name: str) -> bool:
        if name not in self._patches:
            self.check_may_act()
            fork = self.start.fork
            inherited = any(not event.step and event.name == name for event in fork.reused)
            self._patches[name] = self._turn is not None and (inherited or not self._catching_up)
            if self._patches[name]:
                self.mark(kind=history.KIND_PATCH, name=name)
        if self._patches[name] and self.transcript is not None:
            self.transcript[-1].events.add(kind=history.KIND_PATCH, name=name)
        return self._patches[name]

    def emit(self, chunk: Chunk) -> None:
        """A chunk commits with its turn, so replay has nothing to add."""
        self.check_may_act()
        if self._turn is not None and not self._catching_up:
            self._turn_bytes += chunk.ByteSize()
            if self._turn_bytes <= LARGEST_TURN:
                self._turn.chunks.append(chunk)

    def random(self) -> Random:
        self.check_may_act()
        if self._random is None:
            self._random = Random((self.start.seed or self.key) + b"%d" % self.start.generation)
        return self._random

    def check_may_act(self) -> None:
        if self._turn is None and self._script is None:
            raise QueryFailed("a query's handler may only read: it cannot start steps or draw lots")
        if self.ended:
            raise GeneratorExit  # a task that runs on after continue_as_new

    def _cancel_timer(self, step: int) -> None:
        if self._timers.pop(step, None) is not None:
            self.mark(kind=history.KIND_WITHDRAW, step=step)

    def mark(self, **fields: Any) -> None:
        if self._turn is not None and not self.ended:
            self._turn.record.events.add(**fields)

    def _match(
        self,
        step: int,
        kind: "Kind.ValueType",
        name: str,
        digest: bytes,
        seconds: float | None,
        failure: Failure | None = None,
    ) -> Event:
        assert self._script is not None
        try:
            self._recorded = self._script.match(step, kind, name, digest, seconds)
        except Mismatch as mismatch:
            stack = format_user_frames(calling_frames(sys._getframe())) if not self.ended else ""
            if failure is not None:
                problem = f"{mismatch.args[0][:-1]}, {failure.type}: {clip(failure.message, 300)}."
                mismatch.args, stack = (problem, mismatch.args[1]), failure.traceback
            self._block(mismatch, stack)
        return self._recorded

    def _transcribe(
        self, kind: "Kind.ValueType", name: str, data: bytes | None, fields: dict[str, Any]
    ) -> None:
        assert self.transcript is not None
        self.transcript[-1].events.add(
            kind=kind,
            name=name,
            digest=b"" if data is None else _digest(data),
            seconds=fields.get("seconds"),
            failure=fields.get("failure") if self._turn is not None else None,
        )

    def _inherit(self, event: Event, reused: Event) -> None:
        if (reused.kind, reused.name) != (event.kind, event.name):
            self.loop.refuse(
                f"This fork reuses step {event.step} of run {self.start.fork.source_id!r}, which "
                f"was {command_text(reused.kind, reused.name)}, but the code issued "
                f"{command_text(event.kind, event.name)}. Fork from step {event.step} or earlier."
            )
        event.inherited = True


def _digest(data: bytes) -> bytes:
    return blake2b(data, digest_size=8).digest()


def _resolve(future: "asyncio.Future[Event] | None", event: Event) -> None:
    if future is not None and not future.done():
        future.set_result(event)
