"""Works out what a fork takes from its source.

A fork is a new run whose inbox begins with the source's inputs. Its code runs from the top, and
each earlier step finds its result waiting instead of being carried out.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile

from retoma._shared.errors import InvalidArgument
from retoma._shared.protocol import MESSAGES, OUTCOMES, SENDS, STEPS
from retoma.v1 import history_pb2 as history
from retoma.v1.history_pb2 import Event, Failure, Fork, Record, Start
from retoma_server.core import attribution, feeding, fixed, key_scheme


def inherit(start: Start, source_id: str, records: Sequence[Record], step: int) -> list[Event]:
    """Give a fork's start what it takes from its source, and return the fork's inbox."""
    fork, inputs = plan(source_id, records, step)
    carry_over(start, records, fork)
    return inputs


def carry_over(start: Start, records: Sequence[Record], fork: Fork) -> None:
    """Give a start the input and the replay rules of the history that it builds on."""
    origin = records[0].events[0].start
    start.fork.CopyFrom(fork)
    start.args.extend(origin.args)
    start.defaults.extend(origin.defaults)
    start.origin = origin.origin
    if origin.HasField("spent"):
        start.spent.CopyFrom(origin.spent)
    chosen = next((record.events[0].semantics for record in records if record.turn), 0)
    start.semantics, start.keys_by_call = max(chosen, origin.semantics), origin.keys_by_call
    start.fork.inline.extend(fixed.inline_steps(records, by_call=key_scheme.is_by_call(start)))


def plan(source_id: str, records: Sequence[Record], step: int) -> tuple[Fork, list[Event]]:
    """Return the fork's description and inbox. With `step` zero, it begins at the last failure."""
    turns = [record for record in records if record.turn]
    fed = feeding.as_fed(records)
    taken = feeding.reused_in(records, fed)
    # A fork is not cancelled, so it never reaches its source's cleanup.
    events = list(takewhile(lambda event: event.kind != history.KIND_CANCEL, fed))
    cancelled = len(events) < len(fed)
    events = [event for event in events if not feeding.is_mark(event, taken)]
    commands = {event.step: event for event in events if _is_command(event)}
    step = step or _default_step(events, len(commands))
    if not 1 <= step <= len(commands) + 1:
        raise InvalidArgument(
            f"run {source_id!r} has {len(commands)} steps{' before its cleanup' * cancelled}, so "
            f"it cannot be forked at step {step}: choose one from 1 to {len(commands) + 1}"
        )
    reached = next((i for i, e in enumerate(events) if e is commands.get(step)), len(events))
    before, after = events[:reached], events[reached:]
    earlier = {number: command for number, command in commands.items() if number < step}

    inputs = [e for e in before if e.kind in MESSAGES or _is_outcome(e, earlier)]
    inputs += [e for e in after if _is_outcome(e, earlier) and _is_progress(e, earlier[e.step])]
    inputs += _left_running(events, earlier)
    reused = {e.step for e in inputs if e.step and e.kind != history.KIND_CHILD_STARTED}
    reused |= {e.step for e in before if is_over_without_result(e, earlier)}
    # An unfinished child starts again, and is sent again what its forerunner was sent.
    restarted = {e.run_id for e in inputs if e.run_id and e.step not in reused}
    reused -= {n for n, c in earlier.items() if c.kind in SENDS and c.run_id in restarted}

    started_at = records[0].events[0].start.fork.started_at or (turns[0].at if turns else 0)
    fork = Fork(source_id=source_id, step=step, started_at=started_at)
    fork.reused.extend(event for event in before if event.kind == history.KIND_PATCH)
    # A result that the source itself reused belongs to the input that it first had.
    digests = {event.step: event.digest for event in records[0].events[0].start.fork.reused}
    for number in sorted(reused):
        kept = feeding.as_reused(earlier[number])
        kept.digest = digests.get(number) or kept.digest
        if kept.kind == history.KIND_SEND_SIGNAL:
            kept.actor = source_id
        fork.reused.append(kept)
    fork.fixed.extend(fixed.of(records, before, inputs, reused))
    attribution.mark_never_read(inputs, records)
    for event in inputs:
        event.inherited = True
        # A fork has replies and streams of its own.
        event.reply_status, event.after = history.REPLY_STATUS_UNSPECIFIED, 0
        event.ClearField("handled")
    return fork, inputs


def _is_command(event: Event) -> bool:
    return event.kind in STEPS


def _is_outcome(event: Event, commands: Mapping[int, Event]) -> bool:
    return event.kind in OUTCOMES and event.step in commands


def _is_progress(outcome: Event, command: Event) -> bool:
    """Return whether an outcome beside the forked step is kept. Failures and timeouts are not."""
    if outcome.kind == history.KIND_CHILD_STARTED or outcome.HasField("payload"):
        return True
    return command.kind in SENDS and not outcome.HasField("failure")


def is_over_without_result(event: Event, commands: Mapping[int, Event]) -> bool:
    """Return whether a step was refused at once, or given up.

    Timers do not count, as they do no harm. Nor do shielded steps, which get a result.
    """
    if (command := commands.get(event.step)) is None:
        return False
    if event.kind == history.KIND_WITHDRAW:
        return command.kind != history.KIND_TIMER and not command.options.shielded
    return event is command and command.HasField("failure")


def _left_running(events: Sequence[Event], commands: Mapping[int, Event]) -> Iterator[Event]:
    """Yield a failure for each detached child that is still running.

    Such a child outlives the source, so the fork neither starts it again nor can await it.
    """
    ended = {event.step for event in events if event.kind == history.KIND_RESULT}
    started = {e.step: e for e in events if e.kind == history.KIND_CHILD_STARTED}
    for step, event in started.items():
        if step in commands and commands[step].options.detached and step not in ended:
            failure = Failure(
                type="InvalidArgument",
                message=f"detached child {event.run_id!r} belongs to the run that was forked, so "
                f"this run cannot await it: fork from step {step} or earlier",
                reason=history.REASON_REFUSED,
            )
            yield Event(kind=history.KIND_RESULT, step=step, failure=failure, at=event.at)


def _default_step(events: Sequence[Event], step_count: int) -> int:
    failed = [e.step for e in events if e.step and e.HasField("failure") and not e.inherited]
    ending = next((event for event in events[::-1] if event.kind == history.KIND_FAIL), None)
    if ending is not None and not ending.causes:
        # The code itself raised. Its steps all stand, and so do the answers that came after them.
        count = ending.steps_before if ending.HasField("steps_before") else step_count
        last = max(
            (i for i, e in enumerate(events) if _is_command(e) and e.step <= count), default=0
        )
        if not failed or (ending.HasField("steps_before") and failed[-1] < count):
            return max(1, count + _is_answered(events[last:]))
    return failed[-1] if failed else max(step_count, 1)


def _is_answered(events: Sequence[Event]) -> bool:
    return any(e.kind in MESSAGES or e.HasField("payload") for e in events)
