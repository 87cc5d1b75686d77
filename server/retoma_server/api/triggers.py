"""Serves the calls that list triggers and events, and that remove a workflow's triggers."""

import json
from math import inf

from retoma._shared.errors import InvalidArgument, NotFound
from retoma._shared.templates import parts_of
from retoma.v1 import triggers_pb2 as service
from retoma.v1.history_pb2 import Empty
from retoma.v1.worker_service_pb2 import Definition
from retoma_server.api.caller import Caller
from retoma_server.api.checks import Checks, suggestion
from retoma_server.core import reactions, triggers
from retoma_server.engine.catalog import WORKFLOW
from retoma_server.engine.engine import Engine
from retoma_server.engine.services.triggers import pending_of
from retoma_server.store.events import Kept
from retoma_server.views.timeline import payload_text

_USUAL_PAGE, _LARGEST_PAGE = 20, 200
_PREVIEW = 200


def check_triggers(workflow: Definition, checks: Checks) -> None:
    """Refuse a worker's triggers unless every publisher can apply them."""
    for trigger in workflow.triggers:
        what = f"a trigger of workflow {workflow.name}"
        checks.name(trigger.event, f"the event of {what}")
        checks.seconds(trigger.debounce, f"the debounce of {what}")
        if trigger.verb not in (service.VERB_START, service.VERB_CANCEL):
            raise InvalidArgument(f"{what} neither starts nor cancels: upgrade the server")
        if trigger.id or trigger.verb == service.VERB_CANCEL:
            parts_of(trigger.id, f"the id of {what}")
        try:
            for value in trigger.match.values():
                json.loads(value)
        except (ValueError, RecursionError):
            raise InvalidArgument(f"the match of {what} has a value that is not JSON") from None


class TriggerCalls:
    """Shows what triggers there are and what they have done, and removes those left behind."""

    def __init__(self, engine: Engine, checks: Checks) -> None:
        self._engine = engine
        self._checks = checks

    async def list_triggers(self, caller: Caller, request: Empty) -> service.TriggerList:
        await self._engine.triggers.refresh()
        return service.TriggerList(triggers=self._engine.catalog.triggers.all(caller.namespace))

    async def remove_triggers(
        self, caller: Caller, request: service.RemoveTriggersRequest
    ) -> Empty:
        engine, namespace = self._engine, caller.namespace
        name = self._checks.name(request.workflow, "the workflow's name")
        await engine.triggers.refresh()
        if (known := engine.catalog.get(namespace, WORKFLOW, name)) is None:
            hint = suggestion(name, engine.catalog.names(namespace, WORKFLOW))
            raise NotFound(f"no worker has ever had a workflow {name!r}.{hint}")
        for worker in engine.membership.workers.values():
            declares = any(it.name == name and it.triggers for it in worker.info.workflows)
            if declares and worker.namespace == namespace and not worker.info.retiring:
                raise InvalidArgument(
                    f"worker {worker.info.id} has triggers for {name}: take them out of the code "
                    "and deploy that, or stop the worker"
                )
        bare = Definition()
        bare.CopyFrom(known)
        bare.ClearField("triggers")
        await engine.catalog.define(namespace, {(WORKFLOW, name): bare})
        return Empty()

    async def list_events(
        self, caller: Caller, request: service.ListEventsRequest
    ) -> service.EventPage:
        store, now = self._engine.store, self._engine.clock.now()
        name = self._checks.name(request.name, "the event's name")
        size = min(request.page_size, _LARGEST_PAGE) if request.page_size > 0 else _USUAL_PAGE
        found = await store.events.newest(caller.namespace, name, _place(request.page_token), size)
        summaries = {kept.published.id: _summary(kept) for kept in found}
        for row in await store.reactions.of_events(summaries.keys()):
            pending = pending_of(row)
            reaction = pending.plan.reaction
            reaction.state = service.ReactionState.ValueType(row.state)
            if row.state == service.REACTION_STATE_PENDING:
                reaction.reason = reactions.why_pending(pending, now)
            summaries[row.event].reactions.append(reaction)
        page = service.EventPage(events=summaries.values())
        if found:
            id, at, _ = found[-1].published
            if await store.events.newest(caller.namespace, name, (at, id), 1):
                page.next_page_token = f"{at!r}_{id.hex()}"
        return page


def _summary(kept: Kept) -> service.EventSummary:
    id, at, event = kept.published
    text = payload_text(event.payload)
    return service.EventSummary(
        id=triggers.cause_of(id, event).id,
        at=at,
        actor=event.actor,
        preview=text if len(text) <= _PREVIEW else text[:_PREVIEW] + "…",
        woken=kept.woken,
    )


def _place(token: str) -> tuple[float, bytes]:
    if not token:
        return inf, b""
    at, _, id = token.partition("_")
    try:
        return float(at), bytes.fromhex(id)
    except ValueError:
        raise InvalidArgument("the page token is not one that this call has given") from None
