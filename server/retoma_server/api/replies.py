"""Keeps the reply to a write that sets a state, such as a pause, for a repeat of that call.

Made twice in a row, such a write is harmless. Repeated later, it would undo what others have done
since, or reach a new run or schedule that has taken the id.

A reply must outlive the thing that was deleted, so it is stored as an event: those are unique by
key, shared by all servers, and expire with the retention period.
"""

import json
from collections.abc import Awaitable, Callable, Coroutine
from functools import wraps
from hashlib import blake2b
from typing import Any, Protocol, TypeVar

from google.protobuf.message import Message

from retoma._payloads import wire
from retoma.v1.history_pb2 import Event
from retoma.v1.run_service_pb2 import (
    CancelRequest,
    DeleteRequest,
    RetryRequest,
    ScheduleDescription,
    ScheduleId,
    ScheduleRequest,
)
from retoma.v1.triggers_pb2 import CreateWebhookRequest, DeleteWebhookRequest, RotateWebhookRequest
from retoma_server.api.caller import Caller
from retoma_server.core import repeats
from retoma_server.engine.engine import Engine
from retoma_server.store.events import NewEvent

# No caller can publish or wait for a name that has a control character.
_NAME = "\x1freply"


class _Part(Protocol):
    """Stands for any part of the API whose handlers `keeps_reply` can wrap."""

    _engine: Engine


Part = TypeVar("Part", bound=_Part)
_OfWebhook = CreateWebhookRequest | RotateWebhookRequest | DeleteWebhookRequest
_OfRun = CancelRequest | DeleteRequest | RetryRequest
Request = TypeVar("Request", bound=_OfRun | ScheduleId | ScheduleRequest | _OfWebhook)
Reply = TypeVar("Reply", bound=Message)


def keeps_reply(
    kind: type[Reply],
) -> Callable[
    [Callable[[Part, Caller, Request], Awaitable[Reply]]],
    Callable[[Part, Caller, Request], Coroutine[Any, Any, Reply]],
]:
    """Make a handler answer a repeated request id with its first reply, which is of type `kind`.

    The reply is stored before it is sent. A call that fails in between was never acknowledged, and
    its repeat acts afresh.
    """

    def decorate(
        handler: Callable[[Part, Caller, Request], Awaitable[Reply]],
    ) -> Callable[[Part, Caller, Request], Coroutine[Any, Any, Reply]]:
        @wraps(handler)
        async def once(part: Part, caller: Caller, request: Request) -> Reply:
            if not request.request_id:
                return await handler(part, caller, request)
            call = _Call(part._engine, caller.namespace, handler.__name__, request)
            if (body := await call.first_reply()) is None:
                body = await call.keep(await handler(part, caller, request))
            return kind.FromString(body)

        return once

    return decorate


class _Call:
    """Finds and stores the reply to one call, known by its method, target and request id."""

    def __init__(self, engine: Engine, namespace: str, method: str, request: Request) -> None:
        self._engine = engine
        self._namespace = namespace
        self._key = _digest(json.dumps([method, request.id, request.request_id]).encode())
        self._content = _digest(request.SerializeToString(deterministic=True))

    async def first_reply(self) -> bytes | None:
        kept = await self._engine.store.events.find(self._namespace, _NAME, self._key)
        if kept is None:
            return None
        if kept.published.event.request_id != self._content:
            raise repeats.other_values()
        return wire.bytes_of(kept.published.event.payload)

    async def keep(self, message: Message) -> bytes:
        """Store the reply, and return it, or that of a simultaneous repeat which got in first."""
        store, id = self._engine.store.events, self._engine.new_key()
        reply = message.SerializeToString()
        # A schedule's description has its input, so it must be erased with the schedule.
        labels = dict(message.schedule.labels) if isinstance(message, ScheduleDescription) else {}
        event = Event(name=_NAME, request_id=self._content, payload=wire.of_bytes(reply))
        new = NewEvent(id, self._namespace, _NAME, self._key, (), event.SerializeToString(), labels)
        if await store.add(new) is not None:
            await store.fan_out(id)  # no wait fits it
            return reply
        kept = await store.find(self._namespace, _NAME, self._key)
        if kept is None or kept.published.event.request_id != self._content:
            return reply  # another call shares the key, but this one has had its effect
        return wire.bytes_of(kept.published.event.payload)


def _digest(data: bytes) -> str:
    return blake2b(data, digest_size=16).hexdigest()
