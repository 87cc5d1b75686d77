"""Decides what an event does through the triggers that it meets.

This is decided before the event is stored, and stored in the same commit as one *reaction* for
each run to start or cancel. So a deploy changes only what later events do.
"""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from hashlib import blake2b
from typing import NamedTuple

from retoma._shared.errors import InvalidArgument
from retoma._shared.names import check_name
from retoma._shared.templates import parts_of
from retoma.v1.history_pb2 import Cause, Event
from retoma.v1.triggers_pb2 import (
    REACTION_STATE_PENDING,
    REACTION_STATE_REFUSED,
    VERB_CANCEL,
    Reaction,
    ReactionPlan,
    Trigger,
)
from retoma.v1.worker_service_pb2 import Definition
from retoma_server.core.events import match_of

_LONGEST_REASON = 2000


class Armed(NamedTuple):
    """Holds a trigger, with its workflow and its `match` in the form of an event's fields."""

    trigger: Trigger
    workflow: Definition
    match: dict[str, str]


class TriggerTable:
    """Finds the triggers for an event, among the definitions of all namespaces."""

    def __init__(self, definitions: Iterable[tuple[str, Definition]] = ()) -> None:
        self._armed: dict[tuple[str, str], list[Armed]] = {}
        self._digests: Counter[str] = Counter()
        for namespace, workflow in definitions:
            if workflow.triggers:
                self._digests[namespace] += digest_of(workflow)
            # An event that both cancels and starts an id cancels the old run, not the new one.
            for trigger in sorted(workflow.triggers, key=lambda it: it.verb != VERB_CANCEL):
                armed = Armed(trigger, workflow, match_of(trigger.match))
                self._armed.setdefault((namespace, trigger.event), []).append(armed)

    def digest(self, namespace: str) -> int:
        """Return the number that the store has for these triggers, unless they are out of date."""
        return self._digests[namespace]

    def on(self, namespace: str, event: str) -> Sequence[Armed]:
        return self._armed.get((namespace, event), ())

    def all(self, namespace: str) -> list[Trigger]:
        names = sorted(event for space, event in self._armed if space == namespace)
        return [armed.trigger for name in names for armed in self._armed[namespace, name]]


def digest_of(workflow: Definition) -> int:
    """Hash all in a definition that its reactions depend on. Thousands of these sum to an int64."""
    triggers = [
        (it.verb, it.event, sorted(it.match.items()), it.id, it.debounce, it.restart)
        for it in workflow.triggers
    ]
    parameters = [(it.name, it.schema, it.required) for it in workflow.parameters]
    text = json.dumps([workflow.name, workflow.queue, workflow.variadic, parameters, triggers])
    return int.from_bytes(blake2b(text.encode(), digest_size=5).digest()) + 1


def plan(
    triggers: Iterable[Armed],
    event_id: bytes,
    event: Event,
    fields: Mapping[str, str],
    longest: int,
) -> list[tuple[ReactionPlan, Definition]]:
    """List an event's reactions, each with its workflow. `longest` bounds a run's id.

    Of a workflow's triggers that would do the same to the same run, only the first counts.
    """
    planned: dict[object, tuple[ReactionPlan, Definition]] = {}
    for trigger, workflow, match in triggers:
        if not match.items() <= fields.items():
            continue
        made = ReactionPlan(
            reaction=Reaction(
                verb=trigger.verb, workflow=workflow.name, state=REACTION_STATE_PENDING
            ),
            cause=cause_of(event_id, event),
            queue=workflow.queue,
            debounce=trigger.debounce,
            restart=trigger.restart,
            actor=event.actor,
        )
        reaction = made.reaction
        try:
            if trigger.id:
                run_id = fill(trigger.id, fields)
                reaction.run_id = check_name(run_id, f"the id made from {trigger.id!r}", longest)
            else:
                unique = blake2b(event_id + workflow.name.encode(), digest_size=10).hexdigest()
                reaction.run_id = f"{workflow.name[:60]}-{unique}"
        except InvalidArgument as error:
            refuse(made, error)
        same = workflow.name, reaction.verb, reaction.run_id, reaction.reason
        planned.setdefault(same, (made, workflow))
    return list(planned.values())


def refuse(made: ReactionPlan, error: InvalidArgument) -> None:
    made.reaction.state = REACTION_STATE_REFUSED
    made.reaction.reason = str(error)[:_LONGEST_REASON]


def fill(template: str, fields: Mapping[str, str]) -> str:
    """Fill a template from an event's fields.

    Only text and whole numbers will do. With null or an empty text, unrelated events would share
    one result.
    """
    pieces = []
    for text, path in parts_of(template, "the template"):
        pieces.append(text)
        if not path:
            continue
        if path not in fields:
            raise InvalidArgument(
                f"{template!r} needs text or a whole number at {path!r}, where the event has "
                "nothing, a list or an object"
            )
        value = json.loads(fields[path])
        if type(value) not in (str, int) or value == "":
            raise InvalidArgument(
                f"{template!r} needs text or a whole number at {path!r}, where the event has "
                f"{fields[path]}"
            )
        pieces.append(str(value))
    return "".join(pieces)


def cause_of(event_id: bytes, event: Event) -> Cause:
    return Cause(event=event.name, id=event.delivery or event_id.hex())


def cause_text(cause: Cause) -> str:
    return f"event {cause.event!r} ({cause.id})"
