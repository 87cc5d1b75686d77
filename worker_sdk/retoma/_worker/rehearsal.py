"""Tries code on a run's history before a deploy. No activity or step is run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from retoma._authoring.workflows import Workflow
from retoma._payloads.signature import Call, name_of
from retoma._payloads.wire import body_of
from retoma._replay.instance import Instance
from retoma._replay.loop.event_loop import WorkflowFault
from retoma._replay.reading import unreadable, was_accepted
from retoma._replay.reads import Reread
from retoma._replay.turns import replay, take_turn
from retoma._shared.errors import InvalidPayload, QueryFailed
from retoma._worker.calls import call_of, read_arguments
from retoma._worker.registry import Registry
from retoma.v1.history_pb2 import KIND_ACTIVITY, KIND_CLOSED, Arguments, Event, Record
from retoma.v1.worker_service_pb2 import Turn


@dataclass
class Findings:
    """Says what new code would do to one run."""

    # Why it would block the run, or give an activity other arguments than were meant.
    problem: str | None = None
    # Changes that reach the run and do it no harm.
    notes: list[str] = field(default_factory=list)


def rehearse(
    execution: bytes,
    records: Sequence[Record],
    inbox: Sequence[Event],
    arguments: Mapping[int, Arguments],
    workflow: Workflow[..., Any],
    registry: Registry | None,
) -> Findings:
    """Replay the records, and then try what is outstanding: pending activities and the inbox."""
    findings, earlier = Findings(), None
    while True:
        instance = None
        try:
            instance = Instance(workflow, execution, records[0].events[0].start, registry)
            instance.silent = True
            calls = instance.commands.calls = {}
            if earlier is not None:
                instance.reads.resume(earlier)
            for record in records:
                replay(instance, record)
            events = [event for record in records for event in record.events]
            if not instance.ended and all(event.kind != KIND_CLOSED for event in events):
                names = {e.step: e.name for e in events if e.kind == KIND_ACTIVITY}
                for step in sorted(names.keys() & arguments.keys()):
                    _check_order(step, names[step], arguments[step], calls.get(step), findings)
                    if registry is not None and names[step] in registry.activities:
                        activity = registry.activities[names[step]]
                        read_arguments(activity, step, call_of(arguments[step]), registry)
                _go_on(instance, inbox, records[-1].at)
        except Reread as reread:
            earlier = reread
            continue
        except WorkflowFault as fault:
            findings.problem = fault.message
        finally:
            if instance is not None:
                instance.close()
        return findings


def _check_order(
    step: int, name: str, stored: Arguments, call: Call | None, findings: Findings
) -> None:
    """Compare a pending activity's stored arguments with those that this code gives it."""
    if call is None:
        return
    then = [body_of(payload) for payload in stored.values]
    before, now = (list(map(name_of, each)) for each in (then, call))
    if any(before):
        if [each for each in before if each in now] != [each for each in now if each in before]:
            findings.notes.append(
                f"Step {step} called {name}({', '.join(before)}), which is now "
                f"{name}({', '.join(now)}). Its arguments still reach their names."
            )
    elif then != call and sorted(then) == sorted(call):
        raise WorkflowFault(
            f"Step {step} has yet to run {name}, and its arguments are stored by position, in "
            "another order than this code takes them. Keep the old order until the step has ended."
        )


def _go_on(instance: Instance, inbox: Sequence[Event], at: float) -> None:
    """Take the turn that a worker would take next, and try the signals that it leaves unread."""
    inputs = [event for event in inbox if event.number > instance.consumed]
    if inputs or not instance.turns:
        take_turn(instance, Turn(), at, inputs)
    for event in () if instance.ended else instance.mailbox.unread():
        signal = instance.workflow._signals.get(event.name)
        if signal is None and isinstance(instance.served, Registry):
            signal = instance.served.signals.get(event.name)
        if signal is not None:
            instance.loop.call_soon(_try_unread, instance, signal, event)
            instance.loop.drain()


def _try_unread(instance: Instance, signal: Any, event: Event) -> None:
    try:
        signal._decode(body_of(event.payload))
    except InvalidPayload as error:
        # Outside a turn, a default such as `retoma.uuid4` cannot be made.
        if not isinstance(error.__cause__, QueryFailed) and was_accepted(instance, signal, event):
            subject = f"A message {event.name!r} is waiting to be read"
            instance.loop.fail(unreadable(subject, error))
