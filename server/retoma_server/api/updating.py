"""Serves the calls that send a run an update, and that wait for, follow or stop its reply."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from math import inf
from secrets import token_hex

from retoma._payloads import wire
from retoma._shared.calls import GRPC_ROUNDING, travel_time
from retoma._shared.errors import ReplyNotFound
from retoma._shared.protocol import has_ended
from retoma.v1.history_pb2 import Chunk, Empty, Payload
from retoma.v1.run_service_pb2 import (
    ReplyDescription,
    ReplyPage,
    ReplyRequest,
    ReplyStreamRequest,
    UpdateRequest,
)
from retoma.v1.storage_pb2 import StoredReply
from retoma_server.api import executions, waiting
from retoma_server.api.arrivals import Arrivals
from retoma_server.api.caller import Caller
from retoma_server.api.checks import Checks
from retoma_server.api.roles import authorise
from retoma_server.api.streaming import chunks_until
from retoma_server.api.validating import Validating
from retoma_server.core import repeats, replies
from retoma_server.core.reopening import Look
from retoma_server.core.updates import FindUpdate, SendUpdate, StopUpdate
from retoma_server.engine.engine import Engine
from retoma_server.store.base import Found

# The key of the run that had an update, and how that update stands.
_Located = tuple[bytes, StoredReply]


class Updating:
    """Checks updates and stores them, and finds their replies by their keys."""

    def __init__(
        self, engine: Engine, checks: Checks, validating: Validating, arrivals: Arrivals
    ) -> None:
        self._engine = engine
        self._checks = checks
        self._validating = validating
        self._arrivals = arrivals

    async def start_update(self, caller: Caller, request: UpdateRequest) -> ReplyDescription:
        return (await self._accept(caller, request, inf))[1].described

    async def update(self, caller: Caller, request: UpdateRequest) -> ReplyDescription:
        listens = inf if caller.timeout is None else max(0.0, caller.timeout)
        listens /= GRPC_ROUNDING if caller.rounded else 1
        key, reply = await self._accept(caller, request, listens - travel_time(listens))
        del request  # the wait may be long, and the payload large
        caller.let_go()
        return (await self._ended(caller, key, reply)).described

    async def reply_result(self, caller: Caller, request: ReplyRequest) -> ReplyDescription:
        return (await self._ended(caller, *await self._find(caller, request))).described

    async def standing(self, caller: Caller, request: ReplyRequest) -> ReplyDescription:
        """Say how an update stands now. Unlike waiting for it, this never keeps its run alive."""
        authorise(caller, "ReplyResult")
        return (await self._find(caller, request))[1].described

    async def reply_stream(
        self, caller: Caller, request: ReplyStreamRequest
    ) -> AsyncGenerator[ReplyPage, None]:
        name = self._checks.name(request.name or "default", "the stream's name")
        after = self._checks.offset(request.after)
        key, reply = await self._find(caller, request)

        def is_wanted(chunk: Chunk) -> bool:
            return chunk.update == reply.number and (request.all or chunk.stream == name)

        ending = asyncio.create_task(self._ended(caller, key, reply))
        after = max(after, reply.after)
        pages = chunks_until(self._engine, key, after, ending, is_wanted, lambda it: it.until)
        async with aclosing(pages):
            async for chunks in pages:
                yield ReplyPage(chunks=chunks)
        yield ReplyPage(outcome=ending.result().described)

    async def cancel_reply(self, caller: Caller, request: ReplyRequest) -> Empty:
        key, reply = await self._find(caller, request)
        if not has_ended(reply.described.status):
            await self._engine.apply(key, StopUpdate(request.key, caller.name))
        return Empty()

    def prepare(self, caller: Caller, name: str, payload: Payload | None, key: str) -> SendUpdate:
        """Build the operation of an update whose payload has yet to be validated."""
        name = self._checks.name(name, "the update's name")
        payload = wire.of_text("true") if payload is None else payload
        self._checks.body(payload, f"the payload of update {name!r}")
        key = self._checks.name(key, "the update's key")
        return SendUpdate(name, payload, key, repeats.fingerprint(payload), caller.name)

    async def send(self, key: bytes, send: SendUpdate, *, require_same: bool = False) -> _Located:
        """Store a validated update in a run, unless it is a repeat."""
        stored = self._engine.apply(key, send, size=send.payload.ByteSize())
        return await self._reply_to(key, send, await stored, require_same)

    async def _accept(self, caller: Caller, request: UpdateRequest, most: float) -> _Located:
        """Store an update whose handler gets at most so many seconds."""
        engine, checks, namespace = self._engine, self._checks, caller.namespace
        engine.admit()
        run_id = checks.name(request.id, "the run's id")
        payload = request.payload if request.HasField("payload") else None
        send = self.prepare(caller, request.name, payload, request.key or token_hex(12))
        if request.HasField("deadline"):
            most = min(most, checks.seconds(request.deadline, "the deadline"))
        send.time_limit = None if most == inf else most
        with self._arrivals.place(namespace, run_id) as place:

            async def accept(found: Found) -> _Located:
                await self._validating.update(namespace, found.workflow, send)
                await place.reached()
                stored = engine.apply(found.key, send, size=request.ByteSize())
                place.leave()
                return await self._reply_to(found.key, send, await stored, request.require_same)

            return await engine.by_id(namespace, run_id, accept)

    async def _reply_to(
        self, key: bytes, send: SendUpdate, reply: StoredReply | None, require_same: bool
    ) -> _Located:
        if reply is None:
            key, reply = await self._stored(key, send.key)
        send.require_same(reply, payload_too=require_same)
        return key, reply

    async def _find(self, caller: Caller, request: ReplyRequest | ReplyStreamRequest) -> _Located:
        update_key = self._checks.name(request.key, "the update's key")

        async def find(found: Found) -> _Located:
            reply = await self._engine.apply(found.key, FindUpdate(update_key))
            return (
                await self._stored(found.key, update_key) if reply is None else (found.key, reply)
            )

        run_id = self._checks.name(request.id, "the run's id")
        return await self._engine.by_id(caller.namespace, run_id, find)

    async def _stored(self, key: bytes, update_key: str) -> _Located:
        """Read the reply of an update that has ended, in this run or one that had its id before."""
        store, dedupe_key = self._engine.store, replies.dedupe_key_of(update_key)
        if body := await store.replies.by_key(key, dedupe_key):
            return key, StoredReply.FromString(body)
        # The key moves on with the id, so a run that lacks it has no predecessor that had it.
        seen = await self._engine.apply(key, Look([dedupe_key]))
        key = seen.state.predecessor if seen.is_repeat else b""
        while key:
            if body := await store.replies.by_key(key, dedupe_key):
                return key, StoredReply.FromString(body)
            key = await executions.predecessor_of(self._engine, key)
        raise ReplyNotFound(
            f"the run has no reply with the key {update_key!r}: it has had no such update, or an "
            "earlier run with its id had it and has been deleted"
        )

    async def _ended(self, caller: Caller, key: bytes, reply: StoredReply) -> StoredReply:
        if has_ended(reply.described.status):
            return reply
        async with waiting.attending(self._engine, key, caller):
            return await self._engine.replies.wait(key, reply.number)
