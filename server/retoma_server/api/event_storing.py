"""Stores an event in one commit with its reactions, for a publisher or a webhook."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from retoma._payloads import wire
from retoma._shared.errors import InvalidArgument
from retoma.v1.history_pb2 import CHECK_NOTHING, Event, Payload
from retoma.v1.triggers_pb2 import REACTION_STATE_PENDING, VERB_START, ReactionPlan
from retoma.v1.worker_service_pb2 import Definition
from retoma_server.api.checks import Checks
from retoma_server.core import events, reactions, triggers
from retoma_server.engine.catalog import SIGNAL
from retoma_server.engine.engine import Engine
from retoma_server.engine.tasks import log
from retoma_server.store.events import NewEvent
from retoma_server.store.reactions import NewReaction, Subject


class Stored(NamedTuple):
    """Holds an event that has been accepted, and the subjects of its pending reactions."""

    published: events.Published
    subjects: Sequence[Subject]


class EventStoring:
    """Decides an event's reactions by the triggers that are in force, and stores it with them."""

    def __init__(self, engine: Engine, checks: Checks) -> None:
        self._engine = engine
        self._checks = checks

    async def store(
        self,
        namespace: str,
        event: Event,
        key: str | None,
        fields: Mapping[str, str],
        labels: Mapping[str, str],
    ) -> Stored | None:
        """Store an event, or return None if one with its name and key is stored already."""
        engine, name = self._engine, event.name
        terms, body = events.terms_of(namespace, name, fields), event.SerializeToString()
        new = NewEvent(engine.new_key(), namespace, name, key, terms, body, labels)
        if stored := await self._add(new, event, fields, is_fresh=False):
            return stored
        if key is not None and await engine.store.events.find(namespace, name, key):
            return None
        # A worker has changed the triggers through another server, and this one had not heard.
        await engine.triggers.refresh()
        return await self._add(new, event, fields, is_fresh=True)

    async def _add(
        self, new: NewEvent, event: Event, fields: Mapping[str, str], *, is_fresh: bool
    ) -> Stored | None:
        engine, namespace = self._engine, new.namespace
        table, rows = engine.catalog.triggers, list[NewReaction]()
        if armed := table.on(namespace, new.name):
            planned = triggers.plan(armed, new.id, event, fields, engine.limits.name_bytes)
            rows = [await self._row(new, event, plan, workflow) for plan, workflow in planned]
        digest = None if is_fresh else table.digest(namespace)
        at = await engine.store.events.add(new._replace(reactions=rows, triggers=digest))
        if at is None:
            return None
        subjects: dict[Subject, None] = {}
        for row in rows:
            if row.state == REACTION_STATE_PENDING:
                subjects[Subject(namespace, row.workflow, row.run_id)] = None
                continue
            engine.metrics.reactions.labels("refused").inc()
            # Without the reason, which may quote the payload.
            log.warning(
                "a trigger refused an event: `retoma events NAME` says why",
                namespace=namespace,
                name=new.name,
                workflow=row.workflow,
            )
        return Stored(events.Published(new.id, at, event), list(subjects))

    async def _row(
        self, new: NewEvent, event: Event, plan: ReactionPlan, workflow: Definition
    ) -> NewReaction:
        reaction = plan.reaction
        if reaction.verb == VERB_START and reaction.state == REACTION_STATE_PENDING:
            plan.labels.update(new.labels)
            try:
                if workflow.parameters:
                    plan.argument.CopyFrom(await self._argument(new.namespace, event, workflow))
            except InvalidArgument as misfit:
                triggers.refuse(plan, misfit)
        delay, body = reactions.first_delay(plan), plan.SerializeToString()
        id = self._engine.new_key()
        return NewReaction(id, workflow.name, reaction.run_id, reaction.state, delay, body)

    async def _argument(self, namespace: str, event: Event, workflow: Definition) -> Payload:
        """Check an event as the workflow's argument, and return its stamps without its body."""
        signal = self._engine.catalog.get(namespace, SIGNAL, event.name)
        # What the publisher has found out is about the signal's type, which may be another.
        is_same = signal and signal.signals[event.name] == workflow.parameters[0].schema
        argument = wire.with_body_of(event.payload)
        argument.checked, argument.traits = CHECK_NOTHING, event.payload.traits if is_same else ""
        await self._checks.arguments([argument], workflow.name, workflow)
        return wire.without_body(argument)
