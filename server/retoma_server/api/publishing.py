"""Serves the Publish call, which stores an event and wakes the runs that wait for it."""

from retoma._payloads import wire
from retoma._shared.errors import AlreadySent, InvalidPayload, Unavailable
from retoma.v1.history_pb2 import Event, Payload
from retoma.v1.run_service_pb2 import PublishRequest, PublishResponse
from retoma_server.api.caller import Caller
from retoma_server.api.checks import Checks
from retoma_server.api.event_storing import EventStoring
from retoma_server.api.validating import Validating
from retoma_server.core import events, repeats
from retoma_server.engine.engine import Engine


class Publishing:
    """Checks and stores published events, and has each fanned out to the waits that it fits."""

    def __init__(self, engine: Engine, checks: Checks, validating: Validating) -> None:
        self._engine = engine
        self._checks = checks
        self._validating = validating
        self._storing = EventStoring(engine, checks)

    async def publish(self, caller: Caller, request: PublishRequest) -> PublishResponse:
        engine, checks, namespace = self._engine, self._checks, caller.namespace
        engine.admit()
        name = checks.name(request.name, "the event's name")
        given_key = checks.optional_name(request.key, "the event's key")
        request_id = checks.optional_name(request.request_id, "the request id")
        key = f"k:{given_key}" if given_key else f"r:{request_id}" if request_id else None
        checks.labels(request.labels)
        payload = _payload_of(request)
        try:
            fields = await self._validating.event(namespace, name, payload)
        except InvalidPayload:
            # The event's type may have changed since this very call was accepted.
            if (reply := await self._first_reply(caller, request, key)) is None:
                raise
            return reply
        event = Event(name=name, payload=payload, actor=caller.name, request_id=request_id)
        stored = await self._storing.store(namespace, event, key, fields, dict(request.labels))
        if stored is not None:
            await engine.triggers.carry_out(stored.subjects)
            return await self._fan_out(namespace, request, stored.published)
        if (reply := await self._first_reply(caller, request, key)) is None:
            raise Unavailable(f"an earlier event {name!r} with this key was expiring: try again")
        return reply

    async def _first_reply(
        self, caller: Caller, request: PublishRequest, key: str | None
    ) -> PublishResponse | None:
        """Finish what the first call left undone, and return its reply.

        Returns None if this call is not a repeat.
        """
        store = self._engine.store.events
        if key is None or (kept := await store.find(caller.namespace, request.name, key)) is None:
            return None
        first = kept.published.event
        given = repeats.fingerprint(_payload_of(request))
        if request.require_same and given != repeats.fingerprint(first.payload):
            raise repeats.other_values()
        same_call = request.request_id and request.request_id == first.request_id
        if request.refuse_repeat and request.key and not same_call:
            raise AlreadySent(
                f"event {request.name!r} was published with the key {request.key!r} before, "
                "so this one was dropped: give each event a key of its own"
            )
        await self._engine.triggers.finish(caller.namespace, kept.published)
        if kept.fanned_out:
            return PublishResponse(woken=kept.woken)
        return await self._fan_out(caller.namespace, request, kept.published)

    async def _fan_out(
        self, namespace: str, request: PublishRequest, published: events.Published
    ) -> PublishResponse:
        # The event is stored, and any server finishes what is cut short. Only a caller with a key
        # can compare this reply with a later one, and so has to wait for a count that is kept.
        count = await self._engine.events.fan_out(namespace, published)
        if request.key and not count.is_stored:
            raise Unavailable(
                f"event {request.name!r} is stored, but the database was lost before the reply "
                "was: repeat the call with the same key"
            )
        return PublishResponse(woken=count.woken)


def _payload_of(request: PublishRequest) -> Payload:
    return request.payload if request.HasField("payload") else wire.of_text("true")
