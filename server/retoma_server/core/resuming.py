"""Works out what a retry takes from the execution that failed.

A retry is a fork that keeps its run. The code runs from the top, and finds waiting every result,
signal and answer that it had. Only what failed or never finished is carried out again.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from retoma._shared.errors import InvalidArgument
from retoma._shared.protocol import INPUTS, MESSAGES, OUTCOMES
from retoma.v1 import history_pb2 as history
from retoma.v1.history_pb2 import Chunk, Event, Fork, Record
from retoma.v1.storage_pb2 import RunState
from retoma_server.core import attribution, feeding, fixed, fork, retry_spans, steps, undoing
from retoma_server.core.failed import Failed
from retoma_server.core.resending import SentSignals


@dataclass(slots=True)
class Plan:
    """Holds what the next execution begins with."""

    fork: Fork
    inputs: list[Event]
    # The children from this step on start afresh, if they have ended.
    afresh_from: int
    resets: list[Chunk]
    sends: retry_spans.Sends


def plan(
    key: bytes, state: RunState, records: Sequence[Record], step: int, keys_from: float
) -> Plan:
    """Plan a retry. With a `step`, that one and those after it are carried out again.

    Dedupe keys from before the time `keys_from` may have expired.
    """
    past = Failed(records)
    if not step:
        undoing.require_nothing_undone(state.id, past)
    elif not 1 <= step <= past.reach + 1:
        raise InvalidArgument(
            f"run {state.id!r} had {past.reach} steps before it ended or began to clean up, so it "
            f"cannot go on at step {step}: choose one from 1 to {past.reach + 1}"
        )
    last = max(past.failed_after, step - 1)
    first_afresh = step or last + 1
    settled = undoing.settled_children(state.id, past, first_afresh)
    unanswered = past.unanswered - past.replies.final.keys()
    again = set() if step > past.failed_after else (past.causes | unanswered) - settled
    for number, refusal in past.unawaitable().items():
        if number in again and number < first_afresh:
            if number in past.causes:
                raise InvalidArgument(refusal.message)
            again.remove(number)
    _count_chunks(past, past.place_of(last + 1))
    signals = SentSignals(state, past, first_afresh, keys_from)
    if step:
        signals.require_none_twice()
        _bind_answers(past, step)
    inputs, reused = _until(past, last, again, first_afresh, exactly=step > past.failed_after)
    if first_afresh <= max(last, past.source.step - 1):
        inputs = _afresh_from(past, first_afresh, inputs, reused)
    answered = past.replies.last_answered(state.id, past.source, reused, first_afresh)
    before = past.events[: past.place_of(first_afresh)]

    started_at = past.source.started_at or next((it.at for it in records if it.turn), 0)
    planned = Fork(source_id=state.id, step=first_afresh, started_at=started_at, retry=True)
    planned.MergeFrom(Fork(exact_from=past.beside_from, answered=answered))
    if not past.events or past.events[0].HasField("emitted"):
        planned.emitted = past.events[0].emitted if past.events else past.source.emitted
    planned.reused.extend(event for event in past.source.reused if not event.step)
    planned.reused.extend(event for event in before if event.kind == history.KIND_PATCH)
    planned.reused.extend(reused[number] for number in sorted(reused))
    planned.fixed.extend(fixed.of(records, before, inputs, reused, state.accepted + 1))
    planned.spare_events.extend(_spare_events(past, reused))
    planned.spare_signals.extend(signals.spare(reused))
    children = {event.step: event for event in past.source.resumed if event.step not in past.issued}
    for number, command in past.issued.items():
        if command.kind == history.KIND_CHILD and number <= last:
            seed = steps.key_in(state.key_base or key, state.generation, command)
            children[number] = Event(step=number, digest=seed)
            # Nothing stopped a detached child, so it is left as it is, unless it was the cause.
            is_apart = command.options.detached and number not in past.causes
            children[number].options.detached = is_apart or number in settled
    planned.resumed.extend(children[number] for number in sorted(children.keys() - reused.keys()))
    attribution.mark_never_read(inputs, records, state.recorded_signal)
    for event in inputs:
        event.inherited = True
        if event.kind == history.KIND_UPDATE:
            past.replies.mark(event)
    cut_off = {step: it for record in records for step, it in record.cut_off.items()}
    resets = [chunk for step in sorted(cut_off.keys() - reused) for chunk in cut_off[step].chunks]
    return Plan(planned, inputs, first_afresh, resets, retry_spans.Sends.of(past))


def _bind_answers(past: Failed, step: int) -> None:
    """Bind to its prompt each answer whose question may come after a step that runs afresh."""
    place, may_be_early = past.place_of(step), False
    for at, event in enumerate(past.events):
        if event.kind == history.KIND_SIGNAL and event.digest:
            event.if_asked_again |= at >= place or (event.inherited and may_be_early)
        # The inputs that a fresh outcome released are listed before all the steps that they led to.
        may_be_early |= event.kind in OUTCOMES and not event.inherited


def _spare_events(past: Failed, reused: dict[int, Event]) -> list[Event]:
    """List the events that the run has taken, and that no reused wait gives it again."""
    dropped, unused = [], list(past.source.spare_events)
    for event in past.events:
        if event.kind != history.KIND_RESULT or not event.HasField("payload"):
            continue
        wait = past.issued.get(event.step) or past.taken.get(event.step)
        if wait is None or wait.kind != history.KIND_WAIT_EVENT:
            continue
        spare = Event(kind=wait.kind, name=wait.name, options=wait.options)
        spare.MergeFrom(Event(payload=event.payload, actor=event.actor))
        if wait.HasField("payload") and spare in unused:
            unused.remove(spare)
        if event.step not in reused:
            dropped.append(spare)
    return dropped + unused


def _count_chunks(past: Failed, cut: int) -> None:
    """Mark the inputs of which not all that follows has been emitted."""
    for at, event in enumerate(past.events):
        if event.kind not in INPUTS or (event.inherited and at >= past.fed):
            continue
        if at >= min(cut, past.fed):
            event.emitted = 0
        elif at == past.last_fed and past.ending.HasField("emitted"):
            event.emitted = past.ending.emitted
        else:
            event.ClearField("emitted")


def _until(
    past: Failed, last: int, again: set[int], first_afresh: int, *, exactly: bool
) -> tuple[list[Event], dict[int, Event]]:
    """Return the inputs and the reused commands of the steps up to `last`, but for those `again`.

    Unless `exactly`, a timeout that led to the end is left out, and so is what it cut short. What
    led to a reply is not left out for that.
    """
    cut = past.place_of(last + 1)
    tail = cut if exactly else past.tail
    inputs, reused = [], dict(past.taken)
    ended, led = {it.step for it in past.events if it.kind == history.KIND_RESULT}, Event()
    for at, event in enumerate(past.events):
        step, has_failed = event.step, event.HasField("failure")
        stays, is_late = (True, False) if at in past.replies.led_to else (at < tail, at >= cut)
        led = event if event.kind in INPUTS else led
        if event.kind in MESSAGES:
            inputs.append(event)
        elif event.kind == history.KIND_WITHDRAW and (
            led.step in again or led.step >= first_afresh
        ):
            if step not in ended:
                reused.pop(step, None)  # what cut it short runs again, and may not do so twice
        elif event.kind not in OUTCOMES:
            if stays and step <= last and fork.is_over_without_result(event, past.issued):
                reused[step] = past.command_to_reuse(step)
        elif feeding.is_mark(event, past.taken):
            inputs.append(_mark(event))
        elif has_failed and step in again:
            reused.pop(step, None)
            # With no mark its new outcome comes last, so other tasks' steps keep their numbers.
            inputs += [_mark(event)] * (at < tail and step not in past.unanswered)
        elif event.inherited:
            inputs.append(event)
        elif step > last or (has_failed and (is_late or step in past.unfed)):
            continue
        elif event.kind != history.KIND_TIMER_FIRED or stays or not past.is_timeout(at):
            inputs.append(event)
            if event.kind != history.KIND_CHILD_STARTED:
                reused[step] = past.command_to_reuse(step)
    return inputs, reused


def _afresh_from(
    past: Failed, step: int, inputs: list[Event], reused: dict[int, Event]
) -> list[Event]:
    """Take the steps from `step` on out of `reused`, but for what people have answered.

    Each answer still comes in its place, after the steps that came before it.
    """

    def is_answer(event: Event) -> bool:
        asked = event.step > step and reused.get(event.step, event).kind == history.KIND_HOOK
        return event.kind in MESSAGES or (asked and event.HasField("payload"))

    last_answer = max((at for at, event in enumerate(inputs) if is_answer(event)), default=-1)
    # A signal can wait in its buffer for a timer, but an update acts at once on what it finds.
    updates = (at for at, event in enumerate(inputs) if event.kind == history.KIND_UPDATE)
    last_update = max(updates, default=-1)
    kept, offered = [], {}
    for at, event in enumerate(inputs):
        waited = event.kind == history.KIND_TIMER_FIRED and event.step > step and at < last_answer
        if event.step < step:
            kept.append(event)
        elif is_answer(event) or (waited and event.step in reused and not reused[event.step].name):
            offered[event.step] = reused[event.step]
            kept.append(event)
        elif at < (last_update if event.kind == history.KIND_TIMER_FIRED else last_answer):
            kept.append(_mark(event))
    for number in [number for number in reused if number >= step]:
        del reused[number]
    for number, command in offered.items():
        command.inherited = True
        if number in past.issued:
            command.options.CopyFrom(past.issued[number].options)
        reused[number] = command
    return kept


def _mark(outcome: Event) -> Event:
    return Event(kind=outcome.kind, step=outcome.step, at=outcome.at)
