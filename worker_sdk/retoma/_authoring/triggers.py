"""Defines `Trigger`, by which a published event starts or cancels a run."""

from collections.abc import Iterable, Mapping
from typing import Any

from retoma._authoring.events import event_match
from retoma._authoring.signals import Signal
from retoma._shared.durations import Duration, optional_seconds
from retoma._shared.enums import IfEnded, check_choice
from retoma._shared.errors import InvalidArgument
from retoma._shared.templates import parts_of
from retoma.v1.triggers_pb2 import VERB_CANCEL, VERB_START
from retoma.v1.worker_service_pb2 import Definition, WorkerInfo


class Trigger:
    """A trigger picks the published events that start or cancel a workflow's runs.

    `match` maps dotted field paths to the values that an event must have. `id` names the run, with
    paths in braces, as in `"order-{order.id}"`. With `debounce`, one run starts once the events for
    an id have paused for that long, with the last of them. If the id's run has ended, `if_ended`
    says whether another starts: by default one does with `debounce`, and none does without.
    """

    def __init__(
        self,
        signal: Signal[Any],
        *,
        match: Mapping[str, Any] | None = None,
        id: str | None = None,
        debounce: Duration | None = None,
        if_ended: IfEnded | None = None,
    ) -> None:
        if not isinstance(signal, Signal):
            raise InvalidArgument("a trigger needs a Signal, as in Trigger(Signal('paid', Order))")
        self.signal = signal
        self._match = match
        self._id = id or ""
        self._parts = () if id is None else parts_of(id, "the trigger's id")
        self._debounce = optional_seconds(debounce, "debounce") or 0.0
        self._if_ended = None if if_ended is None else check_choice(if_ended, IfEnded, "if_ended")
        if id is None and (debounce is not None or if_ended is not None):
            raise InvalidArgument(
                f"{self!r} has debounce or if_ended, which are about the events for one run id: "
                "give it an id"
            )

    def __repr__(self) -> str:
        return f"Trigger({self.signal!r})"


class Triggers:
    """Holds the triggers of one workflow."""

    def __init__(self, start_on: Iterable[Trigger], cancel_on: Iterable[Trigger]) -> None:
        self._start_on = _only_triggers(start_on, "start_on")
        self._cancel_on = _only_triggers(cancel_on, "cancel_on")
        for trigger in self._cancel_on:
            if not trigger._id:
                raise InvalidArgument(
                    f"{trigger!r} in cancel_on does not say which run to cancel: give it an id, "
                    "as in id='order-{order_id}'"
                )
            if trigger._debounce or trigger._if_ended:
                raise InvalidArgument(
                    f"{trigger!r} in cancel_on has debounce or if_ended, which only a start has"
                )

    def describe(self, workflow: Definition, worker: WorkerInfo) -> None:
        """Add the triggers to their workflow's definition, which has its parameters already."""
        if self._start_on and sum(it.required for it in workflow.parameters) > 1:
            raise InvalidArgument(
                f"workflow {workflow.name} has start_on, so its only argument is the event: "
                "give its other parameters defaults"
            )
        for verb, triggers in ((VERB_START, self._start_on), (VERB_CANCEL, self._cancel_on)):
            for trigger in triggers:
                signal = trigger.signal
                for _, path in trigger._parts:
                    if path and signal._codec.lacks(path):
                        raise InvalidArgument(
                            f"the id of {trigger!r} names the field {path!r}, which the signal's "
                            "type does not have: correct the path, or add the field to the type"
                        )
                match = event_match(signal, trigger._match)
                for path in (*match, *(path for _, path in trigger._parts if path)):
                    if signal._codec.hides(path):
                        raise InvalidArgument(
                            f"{trigger!r} would never find {path!r} in an event: name a field by "
                            "its alias if it has one, and only fields outside lists"
                        )
                usual = "restart" if trigger._debounce else "reuse"
                workflow.triggers.add(
                    workflow=workflow.name,
                    verb=verb,
                    event=signal.name,
                    match=match,
                    id=trigger._id,
                    debounce=trigger._debounce,
                    restart=(trigger._if_ended or usual) == "restart",
                    schema=signal._schema,
                )
                worker.signals[signal.name] = signal._schema


def _only_triggers(given: Iterable[Trigger], what: str) -> list[Trigger]:
    listed = list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(trigger, Trigger) for trigger in listed):
        raise InvalidArgument(f"{what} must list Trigger objects, as in {what}=[Trigger(paid)]")
    return listed
