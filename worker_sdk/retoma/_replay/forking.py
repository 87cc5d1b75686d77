"""Orders the inputs of a fork's code, and checks that it repeats the steps that it reuses.

Steps are numbered as they are issued, so the reused results must come in their first order. An
inherited input of a step that is not reused only marks a place: that step is carried out again, and
all that follows waits for its fresh outcome.
"""

from collections import deque
from collections.abc import Callable, Iterator
from math import inf

from retoma._payloads.wire import text_of
from retoma._replay.call_keys import CallKeys
from retoma._replay.digests import Orders
from retoma._replay.handling import current_handling
from retoma._replay.inline_keys import InlineKeys
from retoma._replay.loop.cancels import NumberedTask
from retoma._replay.script import command_text
from retoma._replay.state import State
from retoma._shared.protocol import INPUTS
from retoma.v1.history_pb2 import (
    KIND_CANCEL,
    KIND_CHILD_STARTED,
    KIND_REJECTED,
    KIND_SIGNAL,
    KIND_STARTED,
    KIND_STOP_UPDATE,
    KIND_TIMER,
    KIND_TIMER_FIRED,
    KIND_UPDATE,
    Event,
)


class Inheritance:
    """Holds what a fork has from its source run, and feeds it to the code in the first order."""

    def __init__(self, state: State, orders: Orders) -> None:
        self._state = state
        self._inherited: list[Event] = []
        self._fresh: list[Event] = []
        # A fresh input has been fed out of any place that the source had for it.
        self._has_diverged = False
        self._keys, self._calls = InlineKeys(), CallKeys()
        for inline in state.start.fork.inline:
            (self._calls if inline.call_digest and state.keys_by_call else self._keys).learn(inline)
        self._spare_events: dict[object, deque[Event]] = {}
        for spare in state.start.fork.spare_events:
            self._spare_events.setdefault(_question(spare), deque()).append(spare)
        # The digest of the source's random values, at each step before which it drew some.
        self._draws: dict[int, bytes] = {}
        for fixed in state.start.fork.fixed:
            if fixed.kind == KIND_REJECTED:
                state.reads.untraced.append(fixed.name)
            elif fixed.kind in INPUTS:
                state.reads.inherit(fixed)
            elif fixed.parameters:
                orders.learn(fixed)
            elif fixed.draws:
                self._draws[fixed.step] = fixed.draws

    def consider(self, command: Event, was_used: bool | None) -> None:
        """Count a handler's step, and give up an offered answer unless its question is the same."""
        if (handling := current_handling.get()) is not None and command.kind != KIND_TIMER:
            handling.issued[command.name] += 1
        offered = self._state.reused.get(command.step)
        if offered is None or not offered.inherited:
            return
        if not (_question(offered) == _question(command) if was_used is None else was_used):
            del self._state.reused[command.step]

    def occurrence(self, command: Event, recorded: Event | None) -> int:
        """Return the occurrence that gives an inline step the key which it had in the source."""
        state, keys, name = self._state, self._keys, command.name
        if command.call_digest and state.keys_by_call:
            return self._occurrence_of_call(command, recorded)
        if not keys.knows(name):
            return command.occurrence
        found = None if recorded is None else recorded.occurrence
        if found is None and command.step in state.reused:
            found = keys.of_step(name, command.step)
        is_settled = found is not None
        if found is None:
            found = keys.of_task(name, command.task, self._running_tasks())
        if found is None and state.start.fork.retry and not command.options.idempotency_key:
            state.loop.refuse(
                f"Before the retry, another task had the inline step {name!r} in this place, so "
                "it is not clear which idempotency key this one must have. If the step has moved "
                "to another function's task, move it back. Otherwise check what it has done "
                "already, and give it an `idempotency_key=` that is made from its item."
            )
        found = keys.in_order(name) if found is None else found
        if command.call_digest and not is_settled:
            found = keys.of_call(name, command.call_digest, found)
        keys.claim(name, found)
        return found

    def _occurrence_of_call(self, command: Event, recorded: Event | None) -> int:
        found = None if recorded is None else recorded.occurrence
        if found is None and command.step in self._state.reused:
            found = self._calls.of_step(command)
        if found is None:
            found = self._calls.of_task(command, self._running_tasks())
        self._calls.claim(command, found)
        return found

    def spare_event(self, wait: Event) -> Event | None:
        """Take the first event that ended the same wait before a retry, unless this is reused."""
        spares = self._spare_events.get(_question(wait))
        return spares.popleft() if spares and wait.step not in self._state.reused else None

    @property
    def is_holding(self) -> bool:
        """Whether an input that came now would have to wait for a step that runs again."""
        return any(event.step <= self._state.steps for event in self._inherited)

    def held_signals(self) -> list[Event]:
        """Return the signals that were never fed, but for answers to the source's questions."""
        held = [it for it in self._inherited if not (it.digest or it.wait)] + self._fresh
        return [event for event in held if event.kind == KIND_SIGNAL]

    def review(self, command: Event) -> None:
        """Mark a live command whose result is reused. Blocks the run if it is not the source's."""
        state, step = self._state, command.step
        fork = state.start.fork
        what, remedy = "fork", f"Fork from step {step} or earlier."
        if fork.retry:
            what, remedy = "retry", f"Terminate the run, and retry it with step={step} or earlier."
        if (reused := state.reused.get(step)) is not None:
            if (reused.kind, reused.name) != (command.kind, command.name):
                state.loop.refuse(
                    f"This {what} reuses step {step} of run {fork.source_id!r}, which was "
                    f"{command_text(reused.kind, reused.name)}, but the code issued "
                    f"{command_text(command.kind, command.name)}. {remedy}"
                )
            # Without an input to compare, only the same order vouches for a step.
            is_same = reused.digest == command.digest and (command.digest or not self._has_diverged)
            if 0 < fork.exact_from <= step and not is_same:
                state.loop.refuse(
                    f"This retry reuses step {step}, which ran beside the failure, but the code "
                    f"now gives it another input, or reaches it in another order. {remedy}"
                )
            command.inherited = True
        if state.cancelled:
            return
        handling = current_handling.get()
        is_live = command.kind != KIND_TIMER and not command.inherited
        if is_live and handling is not None and handling.has_overstepped(command.name):
            does = f"issues {command_text(command.kind, command.name)}"
            state.loop.refuse(handling.contradiction(does))
        drawn = state.rng.digest if state.rng is not None else b""
        if step < fork.step and self._draws.get(step, drawn) != drawn:
            state.loop.refuse(
                f"Before step {step} the code has drawn other values from random() and uuid4() "
                f"than run {fork.source_id!r} did, whose results this {what} reuses. {remedy}"
            )
        if step == fork.step and state.reads.untraced:
            state.loop.refuse(
                f"Run {fork.source_id!r} rejected a message {state.reads.untraced[0]!r}, which "
                "this code does not reject. Fork from a step before that message."
            )

    def stored_chunks(self, event: Event) -> float:
        """Return how many of the chunks that follow from an input an earlier execution stored."""
        if event.kind != KIND_STARTED and not event.inherited:
            return 0
        counted = event if event.inherited else self._state.start.fork
        return counted.emitted if counted.HasField("emitted") else inf

    def release(self, event: Event, can_take: Callable[[Event], bool]) -> Iterator[Event]:
        """Yield what may be fed now that `event` has come. Feed each before asking for the next.

        `can_take` says whether the code could take a message ahead of its place.
        """
        if event.kind == KIND_CANCEL and self._inherited:
            self._inherited.clear()
            self._state.reused.clear()  # cleanup takes the numbers of steps not reached
        (self._inherited if event.inherited else self._fresh).append(event)
        while not self._state.ended and (ready := self._next(can_take)) is not None:
            yield ready

    def _next(self, can_take: Callable[[Event], bool]) -> Event | None:
        state, index = self._state, 0
        while index < len(self._inherited):
            event = self._inherited[index]
            if event.step > state.steps:
                index += 1  # changed code has yet to issue it
            elif not event.step or event.step in state.reused:
                return self._inherited.pop(index)
            elif not self._is_awaited(event) or event.HasField("payload"):
                del self._inherited[index]
            else:
                steps = [fresh.step for fresh in self._fresh]
                if event.step not in steps:
                    return self._way_out(can_take)
                del self._inherited[index]
                return self._fresh.pop(steps.index(event.step))
        if not self._fresh:
            return None
        self._has_diverged |= self._fresh[0].kind != KIND_STARTED
        return self._fresh.pop(0)

    def _is_awaited(self, mark: Event) -> bool:
        """Return whether what follows a mark must wait for its step's fresh outcome."""
        state = self._state
        if mark.kind == KIND_TIMER_FIRED:
            return mark.step in state.timers
        return mark.step in (state.starting if mark.kind == KIND_CHILD_STARTED else state.pending)

    def _running_tasks(self) -> Iterator[bytes]:
        for task in self._state.loop.tasks():
            if isinstance(task, NumberedTask) and task.branch.parent is not None:
                yield task.branch.identity()

    def _way_out(self, can_take: Callable[[Event], bool]) -> Event | None:
        """Let a timer or a Stop past a step that runs again, as it may be all that ends it."""
        state = self._state
        unbegun = {it.update for it in self._inherited if it.kind == KIND_UPDATE}

        def may_pass(event: Event) -> bool:
            if event.kind == KIND_STOP_UPDATE:
                return event.update not in unbegun
            if event.inherited and event.step:
                return event.step <= state.steps and event.step in state.reused
            return can_take(event)

        for at, event in enumerate(self._fresh):
            if event.kind == KIND_TIMER_FIRED and state.start.fork.retry:
                self._has_diverged = True
                return self._take_up_to_timer(at, may_pass)
            if event.kind == KIND_STOP_UPDATE and may_pass(event):
                return self._fresh.pop(at)
        return None

    def _take_up_to_timer(self, timer_at: int, may_pass: Callable[[Event], bool]) -> Event:
        """Take the first input that came before a fresh timer and may pass, or else that timer.

        The timer goes last, or a wait would time out although its answer had come in time.
        """
        timer = self._fresh[timer_at]
        for at, held in enumerate(self._inherited):
            if held.step == timer.step:
                break  # the rest came after this timer in the source too
            if may_pass(held):
                return self._inherited.pop(at)
        for at, earlier in enumerate(self._fresh[:timer_at]):
            if may_pass(earlier):
                return self._fresh.pop(at)
        return self._fresh.pop(timer_at)


def _question(command: Event) -> tuple[object, ...]:
    options = command.options
    asked = options.token, options.prompt, text_of(options.data)
    return command.kind, command.name, *asked, *sorted(options.match.items())
