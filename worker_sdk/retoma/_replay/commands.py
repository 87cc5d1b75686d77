"""Writes the commands that a run's code issues to a live turn, or compares them with a record."""

import sys
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NoReturn, cast

from retoma._payloads import wire
from retoma._payloads.failures import clip, failure_of
from retoma._payloads.signature import Call
from retoma._replay.blocks import Blocks, current_budgets
from retoma._replay.digests import Orders, digest_of, packed, preview_of
from retoma._replay.forking import Inheritance
from retoma._replay.handling import current_handling
from retoma._replay.loop import failing
from retoma._replay.loop.frames import calling_frames, format_user_frames
from retoma._replay.mailbox import Mailbox
from retoma._replay.scopes import current_scope, tightest_scope
from retoma._replay.script import Issued, Mismatch, command_text
from retoma._replay.sends import Sends
from retoma._replay.shown_inputs import ShownInputs
from retoma._replay.state import State
from retoma._replay.step_inputs import LARGE_INPUT, StepInputs
from retoma._replay.swaps import Swaps
from retoma._shared.errors import LimitExceeded
from retoma._shared.protocol import CALL_ARGUMENTS, SENDS, STEPS
from retoma._shared.sizes import LARGE
from retoma.v1 import history_pb2 as history
from retoma.v1.history_pb2 import Chunk, Event, Failure, Kind, Options

LARGEST_TURN = 128 * 1024 * 1024

_KEYED = (history.KIND_ACTIVITY, history.KIND_INLINE, history.KIND_CHILD)
_ATTEMPTED = (history.KIND_ACTIVITY, history.KIND_INLINE)
_WITHOUT_INPUT = (history.KIND_INLINE, history.KIND_WAIT_EVENT)


class Commands:
    """Numbers an instance's commands, and gives each the digest that its key is made from."""

    def __init__(
        self, state: State, mailbox: Mailbox, orders: Orders, inheritance: Inheritance | None
    ) -> None:
        self._state = state
        self._mailbox = mailbox
        self._orders = orders
        self._inheritance = inheritance
        # The size of the inputs and chunks in the live turn.
        self.turn_bytes = 0
        self.inputs = StepInputs()
        # Set by a check before a deploy: each activity's arguments as this code gives them.
        self.calls: dict[int, Call] | None = None
        self._occurrences: dict[tuple[str, bytes], int] = {}
        self._recorded: Event | None = None
        self._blocks = Blocks()
        # Made when an input first differs from the one that its step's result belongs to.
        self._swaps: Swaps | None = None
        # The digest of the random values, as the last command that has one has it.
        self._draws = b""

    @cached_property
    def sends(self) -> Sends:
        return Sends(self._state.start.fork)

    def issue(
        self,
        kind: "Kind.ValueType",
        name: str,
        arguments: list[bytes] | None = None,
        options: Options | None = None,
        **fields: Any,
    ) -> int:
        """Begin a step, and return its number."""
        state = self._state
        state.check_may_act()
        failing.date_handled(state.steps)
        state.loop.responses.acted()
        step, script = state.steps + 1, state.script
        values: Sequence[bytes] = arguments or ()
        order: Sequence[str] = ()
        if script is not None and script.expected and script.expected[0].parameters:
            self._orders.learn(script.expected[0])
        if type(arguments) is Call:
            values, order = self._orders.arrange(kind, name, arguments)
            if self.calls is not None:
                self.calls[step] = arguments
        joined = values[0] if len(values) == 1 else b",".join(values)
        if kind == history.KIND_ACTIVITY and LARGE_INPUT < len(joined) < LARGE:
            digest = own_digest = self.inputs.digests[name].of(joined)
        else:
            digest = own_digest = digest_of(joined) if values else b""
        if script is not None:
            recorded = self._match(Issued(step, kind, name, digest, values, fields.get("seconds")))
            # Only in the recorded order does the digest vouch for each argument.
            is_same = recorded.digest == digest and values is arguments and not order
            digest, order = recorded.digest, recorded.parameters
            self._draws = recorded.draws or self._draws
            if recorded.budgets:
                self._blocks.recognise(current_budgets.get(), recorded.budgets)
            if is_same and recorded.input_chain:
                self.inputs.replayed(recorded, cast(Call, arguments))
        if self._inheritance is not None:
            recorded_use = None if script is None or script.strict else recorded.inherited
            self._inheritance.consider(
                Event(kind=kind, step=step, name=name, options=options), recorded_use
            )
        if digest != own_digest or self._swaps is not None or state.reused:
            self._require_in_place(Issued(step, kind, name, own_digest, values), digest)
        state.steps = step
        occurrence = 0
        if kind in _KEYED:
            given = digest
            if kind == history.KIND_INLINE and state.keys_by_call:
                given = fields.get("call_digest", b"")[CALL_ARGUMENTS]
            occurrence = self._occurrences.get((name, given), 0)
            self._occurrences[name, given] = occurrence + 1
        elif kind in SENDS:
            if step in state.reused or script is not None:
                self.sends.keep(step, send := state.reused.get(step) or recorded)
            else:
                send = Event(step=step, run_id=fields["run_id"], name=name, digest=digest)
                self.sends.take(send, joined)
            occurrence, fields["call_digest"] = send.occurrence, send.call_digest
            fields["arrived_at"] = send.arrived_at
        elif kind == history.KIND_HOOK:
            state.reads.hooks.add(step)
        turn = state.turn
        if (handling := current_handling.get()) is not None:
            fields["update"] = handling.number
            if kind not in _ATTEMPTED and (options is None or not options.detached):
                handling.steps.append(step)
        if kind == history.KIND_INLINE and (branch := failing.current_branch()) and branch.parent:
            fields["task"] = branch.identity()
        if self._inheritance is not None and kind in _WITHOUT_INPUT:
            command = Event(kind=kind, step=step, name=name, options=options, **fields)
            if kind == history.KIND_INLINE:
                command.occurrence = occurrence
                is_recorded = script is not None and not script.strict
                occurrence = self._inheritance.occurrence(
                    command, recorded if is_recorded else None
                )
            elif (spare := self._inheritance.spare_event(command)) is not None:
                fields.update(payload=spare.payload, actor=spare.actor)
        if state.transcript is not None:
            state.transcript.add_command(
                kind,
                values,
                name=name,
                digest=own_digest,
                parameters=order,
                seconds=fields.get("seconds"),
                failure=fields.get("failure") if turn is not None else None,
            )
        if turn is None:
            return step
        event = turn.record.events.add(**fields)
        event.kind, event.step, event.name, event.digest = kind, step, name, digest
        if options is not None:
            event.options.CopyFrom(options)
        if occurrence:
            event.occurrence = occurrence
        if joined:
            event.preview = preview_of(joined)
        if order:
            event.parameters.extend(order)
            self._orders.learn(event)
        if state.rng is not None and state.rng.digest != self._draws:
            event.draws = self._draws = state.rng.digest
        if kind == history.KIND_ACTIVITY and self.inputs.enabled and len(joined) > LARGE_INPUT:
            self.turn_bytes += len(joined)
            turn.arguments.append(b"")
            if self.turn_bytes <= LARGEST_TURN:
                self.inputs.send(turn, event, cast(Call, arguments))
                if values is not arguments:
                    event.input_chain = 0  # the digest is of other values than are stored
        elif arguments is not None:
            self.turn_bytes += len(body := packed(arguments))
            turn.arguments.append(body if self.turn_bytes <= LARGEST_TURN else b"")
        if current_scope.get() and kind != history.KIND_TIMER and (scope := tightest_scope()):
            event.scope = scope.step
        if (budgets := current_budgets.get()) and kind in _KEYED:
            self._blocks.number(budgets)
            event.budgets.extend(budgets)
        if self._inheritance is not None:
            self._inheritance.review(event)
        return step

    def show_input(self, make: Callable[[], Call | None]) -> None:
        """Store an input beside the inline step just issued, for people to read."""
        turn, recorded, shown = self._state.turn, self._recorded, ShownInputs(self.inputs.shown)
        if turn is not None:
            if self.inputs.enabled and (call := make()):
                self.turn_bytes += shown.send(turn, turn.record.events[-1], call, self.turn_bytes)
        elif recorded is not None and recorded.input_digest and (call := make()):
            shown.replayed(recorded, call)

    def end(
        self, kind: "Kind.ValueType", arguments: list[bytes] | None = None, **fields: Any
    ) -> None:
        """Record that the code has returned, failed or continued as new."""
        state = self._state
        self._mailbox.before_ending(kind)
        state.ended = True
        script, values, digest = state.script, [], b""
        if "payload" in fields and (state.transcript is not None or (script and script.strict)):
            values = [wire.text_of(fields["payload"]).encode()]
            digest = digest_of(values[0])
        if script is not None:
            issued = Issued(state.steps + 1, kind, "", digest if script.strict else b"", values)
            self._match(issued, fields.get("failure"))
        if state.transcript is not None:
            state.transcript.add_command(kind, values, digest=digest)
        if (turn := state.turn) is not None:
            turn.record.events.add(kind=kind, **fields)
            if arguments is not None:
                turn.arguments.append(packed(arguments))

    def emit(self, chunk: Chunk) -> None:
        """Add a chunk to the live turn. It commits with the turn, so replay adds nothing."""
        state = self._state
        state.check_may_act()
        state.emitted += 1
        if state.turn is not None and not state.is_emitted_already:
            if (handling := current_handling.get()) is not None:
                chunk.update = handling.number
            self.turn_bytes += chunk.ByteSize()
            if self.turn_bytes <= LARGEST_TURN:
                state.turn.chunks.append(chunk)

    def refusal_of_last(self, live: Failure | None) -> Failure | None:
        """Return why the command just issued failed at once, if it did.

        History overrides the present.
        """
        state = self._state
        if state.script is None or self._recorded is None:
            return live
        refusal = self._recorded.failure if self._recorded.HasField("failure") else None
        if state.transcript is not None and refusal is not None:
            state.transcript[-1].events[-1].failure.CopyFrom(refusal)
        return refusal

    def give_up_turn(self) -> None:
        """Fail the run, because its live turn has grown too large to send."""
        turn = self._state.turn
        assert turn is not None
        error = LimitExceeded(
            f"one turn's commands have {self.turn_bytes:,} bytes of input, and the limit is "
            f"{LARGEST_TURN:,}: start them in batches, or pass references"
        )
        for event in turn.record.events:
            if event.kind in STEPS:
                event.failure.type = "LimitExceeded"
        self.end(history.KIND_FAIL, failure=failure_of(error))

    def require_all_issued(self) -> None:
        """Block the run if the code waits where its history goes on with a command."""
        script = self._state.script
        if script is not None and script.expected:
            recorded = command_text(script.expected[0].kind, script.expected[0].name)
            step = self._state.steps + 1
            self._state.block(script.mismatch(step, recorded, "nothing, and waits"))

    def _require_in_place(self, issued: Issued, digest: bytes) -> None:
        """Block the run if a call has moved. `digest` is the history's, if it has the step."""
        state, recorded = self._state, None
        if (reused := state.reused.get(issued.step)) is not None:
            recorded = reused.digest or issued.digest  # 0.1.0 kept none
        elif state.script is not None:
            recorded = digest if state.semantics >= 2 else issued.digest
        if recorded == issued.digest or (recorded is None and self._swaps is None):
            return
        self._swaps = self._swaps or Swaps(state.reused)
        try:
            self._swaps.review(issued, recorded)
        except Mismatch as mismatch:
            self._block(mismatch, None)

    def _match(self, issued: Issued, failure: Failure | None = None) -> Event:
        assert self._state.script is not None
        try:
            self._recorded = self._state.script.match(issued)
        except Mismatch as mismatch:
            self._block(mismatch, failure)
        return self._recorded

    def _block(self, mismatch: Mismatch, failure: Failure | None) -> NoReturn:
        ended = self._state.ended
        stack = "" if ended else format_user_frames(calling_frames(sys._getframe()))
        if failure is not None:
            reason = f"{failure.type}: {clip(failure.message, 300)}"
            mismatch.problem, stack = f"{mismatch.problem[:-1]}, {reason}.", failure.traceback
        self._state.block(mismatch, stack)
