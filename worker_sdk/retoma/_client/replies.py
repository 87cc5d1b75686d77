"""Sends updates, and defines `Reply`, a client's handle on one."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from math import inf
from secrets import token_hex
from time import monotonic
from typing import Any, Generic, TypeVar, cast, overload

from retoma._authoring.updates import Update, encode_update
from retoma._client.connection import Connection
from retoma._client.streams import Chunk, checked_offset, chunk_of, pages_of
from retoma._client.ui_stream import ui_events
from retoma._payloads.codec import codec_for
from retoma._payloads.failures import exception_for, untyped
from retoma._payloads.wire import body_of, payload_of
from retoma._shared.calls import OUTCOME_GRACE, travel_time
from retoma._shared.durations import Duration, describe, optional_seconds
from retoma._shared.enums import reply_status_of
from retoma._shared.errors import DeadlineExceeded, InvalidArgument, RunClosed, UpdateFailed
from retoma._shared.names import check_name
from retoma._shared.time_left import time_left
from retoma.v1 import history_pb2 as history
from retoma.v1 import run_service_pb2 as service

R = TypeVar("R")
T = TypeVar("T")


class Reply(Generic[R]):
    """Refers to the reply to one update. Any number may exist for the same key."""

    def __init__(
        self, connection: Connection, run_id: str, key: str, update: Update[Any, R] | None = None
    ) -> None:
        self.key = key
        self._connection = connection
        self._run_id = run_id
        self._update = update

    def __repr__(self) -> str:
        return f"<Reply {self.key} of run {self._run_id}>"

    async def result(self) -> R:
        """Wait for the handler, through any outage, and return its result.

        Raises `UpdateFailed` if there is none, or `DeadlineExceeded`.
        """
        request = service.ReplyRequest(id=self._run_id, key=self.key)
        described = await self._connection.call("ReplyResult", request, forever=True)
        return cast(R, result_of(described, self._update))

    @overload
    def stream(
        self, name: str = "default", after: int | None = None, *, type: type[T]
    ) -> AsyncGenerator[Chunk[T], None]: ...
    @overload
    def stream(
        self, name: str = "default", after: int | None = None, *, type: Any = Any
    ) -> AsyncGenerator[Chunk[Any], None]: ...
    async def stream(
        self, name: str = "default", after: int | None = None, *, type: Any = Any
    ) -> AsyncGenerator[Chunk[Any], None]:
        """Yield what the handler and its steps emit, past the offset `after`.

        It ends, or raises, as `result()` would.
        """
        codec = codec_for(type)
        request = service.ReplyStreamRequest(
            id=self._run_id,
            key=self.key,
            name=check_name(name, "the stream's name"),
            after=checked_offset(after),
        )
        async with aclosing(pages_of(self._connection, "ReplyStream", request)) as pages:
            async for page in pages:
                for chunk in page.chunks:
                    yield chunk_of(chunk, codec, self._run_id)
                if page.HasField("outcome"):
                    require_completed(page.outcome)

    async def ui_stream(self) -> AsyncGenerator[str, None]:
        """Yield the reply from its start, as server-sent events for the AI SDK in a browser.

        A reply that fails or is stopped says so in the events, without any detail.
        """
        async with aclosing(ui_events(self._connection, self._run_id, self.key)) as events:
            async for text in events:
                yield text

    async def cancel(self) -> None:
        """Stop the handler and all below it, unless it has ended. The run goes on."""
        request = service.ReplyRequest(id=self._run_id, key=self.key)
        await self._connection.call("CancelReply", request)


def update_request(
    run_id: str, update: Update[Any, Any] | str, payload: Any, key: str | None
) -> service.UpdateRequest:
    name, data = encode_update(update, payload)
    key = token_hex(12) if key is None else check_name(key, "the update's key")
    return service.UpdateRequest(id=run_id, name=name, payload=payload_of(data), key=key)


async def begin(
    connection: Connection, request: service.UpdateRequest, deadline: Duration | None
) -> None:
    """Send an update, and return once it is durable."""
    budget = optional_seconds(deadline, "deadline")
    await _send(connection, "StartUpdate", request, inf if budget is None else budget)


async def ask(
    connection: Connection, request: service.UpdateRequest, deadline: Duration | None
) -> service.ReplyDescription:
    """Send an update and wait for its end, within its deadline and the caller's time left."""
    asked, left = optional_seconds(deadline, "deadline"), time_left()
    budget = min(inf if asked is None else asked, inf if left is None else left - travel_time(left))
    # Only the server knows whether the handler beat the deadline, so the call outlasts that.
    limit = asyncio.timeout(None if budget == inf else budget + OUTCOME_GRACE)
    try:
        async with limit:
            return await _send(connection, "Update", request, budget)
    except RunClosed as closed:
        failed = UpdateFailed(str(closed))
        failed.status = reply_status_of(history.REPLY_STATUS_RUN_ENDED)
        raise failed from None
    except TimeoutError:
        if not limit.expired():
            raise
        raise DeadlineExceeded(
            f"the {describe(budget)} deadline of update {request.name!r} ran out, and no server "
            f"said how it ended: it may yet complete, which `run.reply({request.key!r})` will tell"
        ) from None


async def _send(
    connection: Connection, method: str, request: service.UpdateRequest, budget: float
) -> service.ReplyDescription:
    """Repeat a call through an outage, which counts against its budget."""
    end = monotonic() + budget

    def attempt() -> Any:
        if budget < inf:
            request.deadline = max(0.0, end - monotonic())
        return connection.once(method, request)

    body = await connection.repeat(attempt, forever=method == "Update")
    return service.ReplyDescription.FromString(body)


def result_of(described: service.ReplyDescription, update: Update[Any, Any] | str | None) -> Any:
    if isinstance(update, Update) and update.name != described.name:
        raise InvalidArgument(
            f"the key {described.key!r} is that of update {described.name!r}, and not of "
            f"{update.name!r}: name that one"
        )
    require_completed(described)
    if not isinstance(update, Update):
        return untyped(described.result)
    what = f"the result of update {described.name!r}"
    return update._result_codec.decode(body_of(described.result), what)


def require_completed(described: service.ReplyDescription) -> None:
    if described.status == history.REPLY_STATUS_TIMED_OUT:
        raise DeadlineExceeded(described.failure.message)
    if described.status != history.REPLY_STATUS_COMPLETED:
        described.failure.ClearField("reason")  # whatever the handler raised, it has failed
        failed = cast(UpdateFailed, exception_for(described.failure, UpdateFailed))
        failed.status, failed.began = reply_status_of(described.status), described.began
        raise failed
