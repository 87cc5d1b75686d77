"""Publish."""

from contextlib import suppress

from retoma._errors import Unavailable
from retoma.v1.history_pb2 import Event
from retoma.v1.run_service_pb2 import PublishRequest, PublishResponse
from retoma_server.api.caller import Caller
from retoma_server.api.checks import Checks
from retoma_server.api.schemas import fits
from retoma_server.api.starting import TRUE
from retoma_server.core import events
from retoma_server.engine.catalog import SIGNAL
from retoma_server.engine.engine import Engine
from retoma_server.store.events import NewEvent


class Publishing:
    def __init__(self, engine: Engine, checks: Checks) -> None:
        self._engine = engine
        self._checks = checks

    async def publish(self, caller: Caller, request: PublishRequest) -> PublishResponse:
        engine, checks, namespace = self._engine, self._checks, caller.namespace
        engine.admit()
        name = checks.name(request.name, "the event's name")
        key = checks.optional_name(request.key, "the event's key")
        request_id = checks.optional_name(request.request_id, "the request id")
        payload = request.payload if request.HasField("payload") else TRUE
        what = f"the payload of event {name!r}"
        document = checks.parse(payload, what)
        if (known := engine.catalog.get(namespace, SIGNAL, name)) is not None:
            fits(document, known.signals[name], what)
        event = Event(name=name, payload=payload, actor=caller.name)
        new = NewEvent(
            engine.new_key(),
            namespace,
            name,
            f"k:{key}" if key else f"r:{request_id}" if request_id else None,
            events.terms_of(namespace, name, events.fields_of(document)),
            event.SerializeToString(),
        )
        response = PublishResponse()
        if (at := await engine.store.events.add(new)) is not None:
            # It is stored now. If this is cut short, any server finishes it.
            with suppress(Unavailable):
                published = events.Published(new.id, at, event)
                response.woken = await engine.events.spread(namespace, published)
        return response
