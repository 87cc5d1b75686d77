"""Reads a history as the order in which its code was fed, for forks and retries to build on.

A history that was itself forked or retried has all its inherited inputs at its beginning. Some of
those only mark the place of a step that ran again, and held back all that followed them.
"""

from collections import deque
from collections.abc import Iterator, Sequence

from retoma._shared.protocol import INPUTS, SENDS, STEPS
from retoma.v1.history_pb2 import KIND_CANCEL, KIND_CHILD_STARTED, Event, Record


def as_fed(records: Sequence[Record], *, with_left: bool = False) -> list[Event]:
    """Copy the turns' events, each with its first `now()`. Fresh outcomes take their marks' places.

    A mark that nothing has taken stays, as an inherited input for which `is_mark` holds.
    """
    events = list(_dated(records, with_left))
    reused = reused_in(records, events)
    fed: list[Event] = []
    held: deque[list[Event]] = deque()
    marks: dict[tuple[int, bool], list[Event]] = {}
    for event in events:
        place = event.step, event.kind == KIND_CHILD_STARTED
        if event.kind == KIND_CANCEL:
            fed += [*(slot[0] for slot in held), event]
            held.clear()
            marks.clear()
        elif event.kind not in INPUTS:
            fed.append(event)
        elif not event.inherited and (event.step, True) in marks:
            # A child that had ended gives its result in place of its start, and not again later.
            marks.pop((event.step, True))[0] = event
            if event.kind != KIND_CHILD_STARTED and (later := marks.pop(place, None)):
                held.remove(later)
        elif not event.inherited and place in marks:
            marks.pop(place)[0] = event
        else:
            held.append([event])
            if is_mark(event, reused):
                marks[place] = held[-1]
        while held and not is_mark(held[0][0], reused):
            fed.append(held.popleft()[0])
    return fed + [slot[0] for slot in held]


def reused_in(records: Sequence[Record], events: Sequence[Event]) -> dict[int, Event]:
    """Return the commands whose results this history took from its source, or may yet take."""
    afresh = {event.step for event in events if event.kind in STEPS and not event.inherited}
    offered = records[0].events[0].start.fork.reused
    return {it.step: it for it in offered if it.step and not (it.inherited and it.step in afresh)}


def as_reused(command: Event) -> Event:
    """Return what a fork or a retry keeps of a command whose result it reuses."""
    refusal = command.failure if command.HasField("failure") else None
    kept = Event(
        kind=command.kind,
        step=command.step,
        name=command.name,
        failure=refusal,
        digest=command.digest,
    )
    if command.kind in SENDS:
        kept.run_id, kept.occurrence = command.run_id, command.occurrence
        kept.call_digest = command.call_digest
    return kept


def is_mark(event: Event, reused: dict[int, Event]) -> bool:
    return event.inherited and event.kind in INPUTS and event.step > 0 and event.step not in reused


def _dated(records: Sequence[Record], with_left: bool) -> Iterator[Event]:
    turns = ((record.at, event) for record in records if record.turn for event in record.events)
    left = ((event.at, event) for event in records[-1].left if with_left)
    for at, event in (*turns, *left):
        copy = Event()
        copy.CopyFrom(event)
        if not event.inherited:
            copy.at = at
        yield copy
