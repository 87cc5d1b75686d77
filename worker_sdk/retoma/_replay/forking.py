"""Orders the inputs of a fork's code, and checks that it repeats the steps that it reuses.

Steps are numbered as they are issued, so the reused results must come in their first order. An
inherited input of a step that is not reused only marks a place: that step is carried out again, and
all that follows waits for its fresh outcome.
"""

from collections import deque
from collections.abc import Iterator
from math import inf

from retoma._replay.digests import Orders
from retoma._replay.handling import current_handling
from retoma._replay.inline_keys import InlineKeys
from retoma._replay.loop.cancels import NumberedTask
from retoma._replay.loop.failing import Branch, current_branch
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
        # The timers that never fired in the source, because an inherited input came first.
        self._forestalled = set(state.start.fork.forestalled)
        # The task that issued each step. It decides whether such a timer is held.
        self._task_of_step: dict[int, Branch] = {}
        self._keys = InlineKeys()
        for inline in state.start.fork.inline:
            self._keys.learn(inline)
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
        """Note who issues a step, and give up an offered answer unless its question is the same."""
        if self._forestalled and (branch := current_branch()) is not None:
            self._task_of_step[command.step] = branch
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
        if not keys.knows(name):
            return command.occurrence
        found = None if recorded is None else recorded.occurrence
        if found is None and command.step in state.reused:
            found = keys.of_step(name, command.step)
        if found is None:
            found = keys.of_task(name, command.task, self._running_tasks())
        if found is None and state.start.fork.retry and not command.options.idempotency_key:
            state.loop.refuse(
                f"Before the retry, another task had the inline step {name!r} in this place, so "
                "it is not clear which idempotency key this one must have. If the step has moved "
                "to another function's task, move it back. Otherwise check what it has done "
                "already, and give it an `idempotency_key=` that is made from its item."
            )
        keys.claim(name, found := keys.in_order(name) if found is None else found)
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

    def release(self, event: Event) -> Iterator[Event]:
        """Yield what may be fed now that `event` has come. Feed each before asking for the next."""
        if event.kind == KIND_CANCEL and self._inherited:
            self._inherited.clear()
            self._state.reused.clear()  # cleanup takes the numbers of steps not reached
        (self._inherited if event.inherited else self._fresh).append(event)
        while not self._state.ended and (ready := self._next()) is not None:
            yield ready

    def _next(self) -> Event | None:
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
                    return self._way_out(event.step)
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

    def _way_out(self, awaited: int) -> Event | None:
        """Let a timer or a Stop through, as it may be all that ends the awaited step."""
        unbegun = {it.update for it in self._inherited if it.kind == KIND_UPDATE}
        for at, event in enumerate(self._fresh):
            is_timer = event.kind == KIND_TIMER_FIRED and self._state.start.fork.retry
            if is_timer and not self._would_overtake(event.step, awaited):
                return self._fresh.pop(at)
            if event.kind == KIND_STOP_UPDATE and event.update not in unbegun:
                return self._fresh.pop(at)
        return None

    def _would_overtake(self, timer: int, awaited: int) -> bool:
        """Return whether a timer must yield to the held input that forestalled it in the source.

        One whose block the awaited step was begun in need not, as that step must still time out.
        """
        outer, inner = self._task_of_step.get(timer), self._task_of_step.get(awaited)
        bounds = outer and inner and timer < awaited and inner.is_within(outer, since=timer)
        return timer in self._forestalled and not bounds


def _question(command: Event) -> tuple[object, ...]:
    options = command.options
    return command.kind, command.name, options.token, options.prompt, *sorted(options.match.items())
