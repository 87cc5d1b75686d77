"""What a fork takes from its source.

A fork is a new run whose inbox begins with the source's inputs. Its code runs from the top, and
each earlier step finds its result waiting instead of being carried out.
"""

from collections.abc import Sequence

from retoma._errors import InvalidArgument
from retoma.v1 import history_pb2 as history
from retoma.v1.history_pb2 import Event, Fork, Record


def plan(source_id: str, records: Sequence[Record], step: int) -> tuple[Fork, list[Event]]:
    """The fork's description and inbox. With `step` zero, it begins where things went wrong."""
    turns = [record for record in records if record.turn]
    events = [(record.at, event) for record in turns for event in record.events]
    commands = {event.step: event for _, event in events if _is_command(event)}
    step = step or _default_step([event for _, event in events], len(commands))
    if not 1 <= step <= len(commands) + 1:
        raise InvalidArgument(
            f"run {source_id!r} has {len(commands)} steps, so it cannot be forked at step {step}: "
            f"choose one from 1 to {len(commands) + 1}"
        )
    fork = Fork(source_id=source_id, step=step, started_at=turns[0].at if turns else 0)
    inputs: list[Event] = []
    answered: set[int] = set()
    reached = False
    for at, event in events:
        if event.kind == history.KIND_CANCEL:
            break
        reached = reached or (_is_command(event) and event.step == step)
        if event.kind == history.KIND_PATCH and not reached:
            fork.reused.append(event)
        elif _is_reused(event, step, reached):
            inputs.append(Event())
            inputs[-1].CopyFrom(event)
            inputs[-1].inherited = True
            inputs[-1].at = event.at if event.inherited else at
            if event.kind != history.KIND_CHILD_STARTED:
                answered.add(event.step)
    if turns and records[0].events[0].start.fork.started_at:
        fork.started_at = records[0].events[0].start.fork.started_at
    for number in sorted(answered - {0}):
        command = commands[number]
        fork.reused.add(kind=command.kind, step=number, name=command.name)
    return fork, [event for event in inputs if not event.step or event.step in answered]


def _is_command(event: Event) -> bool:
    return history.KIND_ACTIVITY <= event.kind < history.KIND_COMPLETE


def _is_reused(event: Event, step: int, reached: bool) -> bool:
    if event.kind == history.KIND_SIGNAL:
        return not reached
    if event.kind >= history.KIND_CANCEL or not 0 < event.step < step:
        return False
    # Work done beside the forked step stays done, but a wait that ran out beside it starts again.
    return not reached or event.HasField("payload") or event.kind == history.KIND_CHILD_STARTED


def _default_step(events: Sequence[Event], step_count: int) -> int:
    failed = [e.step for e in events if e.kind == history.KIND_RESULT and e.HasField("failure")]
    return failed[-1] if failed else max(step_count, 1)
