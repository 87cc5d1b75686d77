"""Decides which updates a run's code begins, and keeps track of their handlers.

An update is judged before it is fed, and only on a live turn. One that must wait, or is refused,
changes nothing and is left out of the history. So replay begins every update that it finds, under
the rule that was recorded with it, and never runs a validator.
"""

import asyncio
import inspect
from collections.abc import Callable
from contextvars import Context, copy_context
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import structlog

from retoma._payloads.failures import failure_of
from retoma._payloads.wire import body_of
from retoma._replay.handling import Handling, current_handling
from retoma._replay.loop.cancels import NumberedTask
from retoma._replay.reading import once_fitted, read_update, unreadable
from retoma._replay.scopes import Scope, current_scope
from retoma._replay.script import REMEDY, Mismatch
from retoma._replay.specs import UpdateSpec
from retoma._replay.state import State
from retoma._shared.enums import reply_status_of
from retoma._shared.errors import InvalidArgument, InvalidPayload
from retoma.v1 import history_pb2 as history
from retoma.v1.history_pb2 import Busy, Event, Failure, ReplyStatus
from retoma.v1.worker_service_pb2 import Turn

_log = structlog.get_logger("retoma.workflow")


@dataclass(slots=True)
class _Handler:
    """Holds what `Update.on` was given."""

    spec: UpdateSpec
    call: Callable[[Any], object]
    busy: "Busy.ValueType"
    validate: Callable[[Any], object] | None
    # Each call gets a copy.
    context: Context


class Updates:
    """Holds the handlers of a run's updates, and the calls of those that have not ended."""

    def __init__(self, state: State, open_scope: Callable[[float], Scope]) -> None:
        self._state = state
        self._open_scope = open_scope
        self._handlers: dict[str, _Handler] = {}
        self.running: dict[int, Handling] = {}
        # The tasks that wait in `finish`, and the names that have kept them waiting.
        self._finishing: list[asyncio.Future[Any] | None] = []
        self._held: set[str] = set()
        # Replies that replay has come to and the history does not have. The next turn has them.
        self._unreported: dict[int, Event] = {}
        self._warned: set[str] = set()

    def set_handler(
        self,
        spec: UpdateSpec,
        call: Callable[[Any], object],
        busy: "Busy.ValueType",
        validate: Callable[[Any], object] | None,
    ) -> None:
        context = copy_context()
        # The handler outlives the block, or the other handler, that sets it.
        context.run(current_scope.set, None)
        context.run(current_handling.set, None)
        self._handlers[spec.name] = _Handler(spec, call, busy, validate, context)

    async def finish(self, others: "Callable[[], list[asyncio.Future[Any]]]") -> None:
        """Wait until no handler is running and there are no `others`, and then take no updates.

        Meanwhile each name may keep it waiting once, since a handler may be waiting for another.
        A handler waits neither for itself, nor for one that is waiting here for it.
        """
        asking = it.task if (it := current_handling.get()) else asyncio.current_task()
        self._finishing.append(asking)
        spared = self._finishing if asking in self.tasks() + others() else []
        try:
            while tasks := [task for task in self.tasks() + others() if task not in spared]:
                self._hold_running()
                await asyncio.wait(tasks)
        finally:
            self._finishing.remove(asking)
            self._held = self._held if self._finishing else set()
        self._handlers.clear()

    def _hold_running(self) -> None:
        if self._finishing:
            self._held.update(call.name for call in self.running.values())

    def report(self, turn: Turn) -> None:
        turn.ready_for.extend(name for name in self._handlers if self._is_ready(name))

    # Judging

    def judge(self, update: Event, verdict: Event) -> None:
        """Write into `verdict` that the update begins or is refused, unless it has to wait."""
        if not self._is_ready(update.name):
            return
        handler = self._handlers[update.name]
        refusal: Failure | None
        if handler.busy == history.BUSY_REFUSE and self._calls_of(update.name):
            message = f"update {update.name!r} was refused: an earlier one is still being handled"
            refusal = Failure(type="Busy", message=message)
        else:
            refusal = self._validate(handler, update)
        if refusal is None:
            verdict.reply_status, verdict.busy = history.REPLY_STATUS_RUNNING, handler.busy
        else:
            verdict.reply_status = history.REPLY_STATUS_REFUSED
            verdict.failure.CopyFrom(refusal)

    def _is_ready(self, name: str) -> bool:
        handler, calls = self._handlers.get(name), self._calls_of(name)
        if handler is None or self._state.cancelled or name in self._held:
            return False
        if not calls:
            return True
        if self._finishing or handler.busy == history.BUSY_QUEUE or any(it.told for it in calls):
            return False
        # An interrupting update begins before the next may interrupt it.
        return handler.busy != history.BUSY_INTERRUPT or len(calls) == 1

    def _calls_of(self, name: str) -> list[Handling]:
        return [call for call in self.running.values() if call.name == name]

    def _validate(self, handler: _Handler, update: Event) -> Failure | None:
        """Read and validate a payload, and leave the run as it was."""
        state, refusals = self._state, list[Failure]()
        turn, now, drawn = state.turn, state.now, state.rng and state.rng.position()
        sent = body_of(update.payload)

        def validate() -> None:
            try:
                value = handler.spec._decode(sent)
            except InvalidPayload as error:
                if once_fitted(sent, handler.spec._codec, presumed=False):
                    subject = f"An update {update.name!r} was accepted for this run"
                    state.loop.fail(unreadable(subject, error))
                refusals.append(failure_of(error))
                return
            state.turn = None  # so that it can only read
            try:
                if handler.validate is not None:
                    _require_yes(update.name, handler.validate(value))
            except Exception as error:
                refusals.append(failure_of(error))

        state.now = max(now, state.turn_at)
        try:
            state.loop.call_soon(validate, context=handler.context.copy())
            state.loop.drain()
        finally:
            state.turn, state.now = turn, now
            if state.rng is not None:
                state.rng.return_to(drawn or None)
        return refusals[0] if refusals else None

    # Handling

    def can_begin(self, update: Event) -> bool:
        """Return whether an inherited update has a handler, and would cut off no completed call."""
        cut = self._calls_of(update.name) if update.busy == history.BUSY_INTERRUPT else ()
        is_harmless = all(it.told != history.REPLY_STATUS_COMPLETED for it in cut)
        return update.name in self._handlers and is_harmless

    def begin(self, update: Event) -> None:
        """Start the handler of an update that has been accepted."""
        state = self._state
        if (handler := self._handlers.get(update.name)) is None:
            problem = f"The history has an update {update.name!r}, and the code no handler for it."
            state.block(Mismatch(problem, REMEDY))
        self._hold_running()
        context = handler.context.copy()
        value = context.run(read_update, state, handler.spec, update)
        earlier = [] if update.busy == history.BUSY_PARALLEL else self._calls_of(update.name)
        for other in earlier if update.busy == history.BUSY_INTERRUPT else ():
            other.stop(history.REPLY_STATUS_INTERRUPTED, "a later one took its place")
        handling = self.running[update.update] = Handling(state, handler.spec, update)
        work = self._handle(handling, partial(handler.call, value), earlier)
        handling.task = state.loop.create_task(work, name=f"update {update.name}", context=context)
        cast(NumberedTask, handling.task).branch = handling.branch

    def stop(self, request: Event) -> None:
        if (handling := self.running.get(request.update)) is not None:
            by = request.actor and f" by {request.actor}"
            handling.stop(history.REPLY_STATUS_CANCELLED, f"it was cancelled{by}")

    def stop_all(self, why: str) -> None:
        for handling in self.running.values():
            handling.stop(history.REPLY_STATUS_RUN_ENDED, why)

    def tasks(self) -> "list[asyncio.Future[Any]]":
        return [it.task for it in self.running.values()]

    async def _handle(
        self, handling: Handling, call: Callable[[], object], earlier: list[Handling]
    ) -> None:
        state = self._state
        try:
            reply = await handling.run(call, earlier, self._open_scope)
        finally:
            del self.running[handling.number]
        # Its caller hears of any error, so no retry of the run may take a failed step up again.
        state.loop.responses.acted(is_handling=True)
        if handling.told and not state.cancelled and _differ(handling.told, reply.reply_status):
            state.loop.refuse(handling.contradiction(_what_it_does(reply)))
        if state.turn is None:
            self._unreported[handling.number] = reply
        elif not state.ended:
            state.turn.record.events.append(reply)

    # Replay

    def replayed(self, reply: Event) -> None:
        """Block the run unless a handler has ended as its caller was told."""
        own = self._unreported.pop(reply.update, None)
        if own is None or _differ(reply.reply_status, own.reply_status):
            problem = (
                f"The history has the reply to update {reply.name!r} as "
                f"{reply_status_of(reply.reply_status)}, but its handler "
                f"{'goes on' if own is None else _what_it_does(own)}."
            )
            self._state.block(Mismatch(problem, REMEDY), own.failure.traceback if own else "")
        if own.payload != reply.payload and reply.name not in self._warned:
            self._warned.add(reply.name)
            _log.warning("a handler's result differs from its caller's reply", update=reply.name)

    def add_unreported(self, turn: Turn) -> None:
        """Put the replies of handlers that changed code has ended sooner into a live turn."""
        turn.record.events.extend(self._unreported.values())
        self._unreported.clear()


def _require_yes(name: str, verdict: object) -> None:
    if inspect.isawaitable(verdict):
        if inspect.iscoroutine(verdict):
            verdict.close()
        raise InvalidArgument(f"the validator of update {name!r} cannot wait: use plain `def`")
    if verdict is not None and not verdict:
        raise ValueError(f"the validator of update {name!r} returned {verdict!r}")


def _differ(*endings: "ReplyStatus.ValueType") -> bool:
    """Return whether a handler returned in one of two endings, and not in the other."""
    return endings.count(history.REPLY_STATUS_COMPLETED) == 1


def _what_it_does(reply: Event) -> str:
    if reply.reply_status == history.REPLY_STATUS_COMPLETED:
        return "returns"
    return f"raises {reply.failure.type}" if reply.failure.type else "is cut off"
