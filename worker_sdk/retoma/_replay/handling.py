"""Runs the handler of one update, and says how it ended."""

import asyncio
import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from retoma._payloads.failures import failure_of
from retoma._payloads.wire import payload_of
from retoma._replay.loop.cancels import NumberedTask
from retoma._replay.loop.failing import Branch
from retoma._replay.scopes import Scope
from retoma._replay.specs import UpdateSpec
from retoma._replay.state import State
from retoma._shared.enums import reply_status_of
from retoma._shared.errors import DeadlineExceeded, InvalidPayload
from retoma.v1 import history_pb2 as history
from retoma.v1.history_pb2 import Event, Failure, ReplyStatus

current_handling: ContextVar["Handling | None"] = ContextVar("retoma_handling", default=None)


class Handling:
    """Stands for one call of an update's handler, with the tasks and steps that it has begun."""

    task: "asyncio.Task[None]"

    def __init__(self, state: State, spec: UpdateSpec, update: Event) -> None:
        self._state = state
        self._spec = spec
        self.name, self.number = update.name, update.update
        self._key, self._until = update.key, update.until
        # Its tasks are known by its number, in whatever order updates come.
        self.branch = Branch(Branch(None, ""), f"update {self.name}", self.number)
        # The steps that end with it if it is stopped.
        self.steps: list[int] = []
        # Set once it has been told to stop: how its reply ends, and why.
        self.stopped: tuple[ReplyStatus.ValueType, str] | None = None
        # In a retry: how its caller was told that it ended, if it did.
        self.told = update.reply_status
        self._handled = update.handled
        # In a retry: how many steps of each name it has issued, timers aside.
        self.issued = Counter[str]()
        self._deadline: Scope | None = None

    @property
    def is_stopping(self) -> bool:
        return self.stopped is not None or (self._deadline is not None and self._deadline.expired)

    def stop(self, status: "ReplyStatus.ValueType", why: str) -> None:
        """Cancel the handler. A second cancel would cut its cleanup short, so only one counts."""
        if not self.is_stopping:
            self.stopped = status, why
            if self._deadline is not None:
                self._deadline.disarm()
            self.task.cancel(why)

    def has_overstepped(self, name: str) -> bool:
        """Return whether it has issued a step of this name beyond those behind its reply."""
        if not self.told or (self._handled.cut_off and self.is_stopping) or self.task.done():
            return False
        return self.issued[name] > self._handled.steps.get(name, 0)

    def contradiction(self, does: str) -> str:
        """Say why a retry cannot go on, now that the handler `does` something else than it did."""
        return (
            f"The caller of update {self.name!r} has its reply ({reply_status_of(self.told)}), "
            f"but in this retry its handler {does}. Terminate the run, and retry it from a step "
            "after that reply. Or, if the code has changed, bring the old code back."
        )

    async def run(
        self,
        call: Callable[[], object],
        earlier: Sequence["Handling"],
        open_scope: Callable[[float], Scope],
    ) -> Event:
        """Call the handler once the `earlier` ones have ended, and return its reply."""
        reply = Event(kind=history.KIND_REPLY, name=self.name, update=self.number, key=self._key)
        current_handling.set(self)
        responses = self._state.loop.responses
        errors_before = responses.count
        if self._until:
            self._deadline = open_scope(max(0.0, self._until - self._state.now))
            if self.told and self._deadline.step not in self._state.reused:
                self._deadline.disarm()  # it ended in time, however long repeating it takes
        scope = self._deadline
        try:
            if earlier:
                await asyncio.wait([each.task for each in earlier])
            if inspect.isawaitable(value := call()):
                value = await value
            self._complete(reply, value)
        except (Exception, asyncio.CancelledError, BaseExceptionGroup) as error:
            if self._state.ended or self._state.loop.sealed:
                raise
            is_late = scope is not None and (scope.expired or scope.until <= self._state.turn_at)
            reply.reply_status, failure = self._ending(error, is_late)
            reply.failure.CopyFrom(failure)
        reply.causes.extend(responses.seen_by(self.branch, errors_before))
        if scope is not None:
            scope.disarm()
        if self.is_stopping or reply.reply_status != history.REPLY_STATUS_COMPLETED:
            await self._stop_the_rest(reply.reply_status)
        return reply

    def _complete(self, reply: Event, value: object) -> None:
        reply.reply_status = history.REPLY_STATUS_COMPLETED
        try:
            reply.payload.CopyFrom(payload_of(self._spec._encode_result(value)))
        except InvalidPayload as error:
            reply.failure.CopyFrom(failure_of(error))

    def _ending(
        self, error: BaseException, is_late: bool
    ) -> tuple["ReplyStatus.ValueType", Failure]:
        is_cancel = isinstance(error, asyncio.CancelledError)
        if is_cancel and self.stopped is not None:
            status, why = self.stopped
        elif is_late and (is_cancel or isinstance(error, DeadlineExceeded)):
            status, why = history.REPLY_STATUS_TIMED_OUT, "its deadline ran out"
        else:
            return history.REPLY_STATUS_FAILED, failure_of(error)
        return status, Failure(message=f"update {self.name!r} was cut off: {why}")

    async def _stop_the_rest(self, status: "ReplyStatus.ValueType") -> None:
        """Stop what the handler had begun and was not waiting for: tasks, hooks and children."""
        state = self._state
        self.stopped = self.stopped or (status, "")
        if tasks := [it for it in state.loop.tasks() if it is not self.task and self._owns(it)]:
            for task in tasks:
                if not task.cancelling():
                    task.cancel()
            await asyncio.wait(tasks)
        why = f"update {self.name!r}, which began it, has ended"
        cancel = Failure(type="RunCancelled", message=why, reason=history.REASON_CANCELLED)
        for step in self.steps:
            if (future := state.pending.get(step)) is not None:
                state.withdraw(step)
                if not future.done():  # other code may be waiting for such a child
                    future.set_result(Event(step=step, failure=cancel))

    def _owns(self, task: "asyncio.Task[Any]") -> bool:
        return isinstance(task, NumberedTask) and task.branch.is_within(self.branch)
