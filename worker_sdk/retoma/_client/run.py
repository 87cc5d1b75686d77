"""Defines `Run`, a client's handle on one run."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from datetime import datetime
from secrets import token_hex
from typing import Any, Generic, Literal, TypeVar, cast, overload

from retoma._authoring.budgets import Budget, budget_message
from retoma._authoring.queries import Query
from retoma._authoring.signals import Signal, encode_signal
from retoma._authoring.updates import Update
from retoma._client import replies
from retoma._client.approvals import since_of
from retoma._client.connection import Connection
from retoma._client.replies import Reply
from retoma._client.streams import Chunk, checked_offset, chunk_of, pages_of
from retoma._client.views import HistoryEvent, RunDescription, description_of, events_of
from retoma._payloads.codec import Codec, codec_for
from retoma._payloads.failures import clip, exception_for, untyped
from retoma._payloads.wire import body_of, payload_of
from retoma._shared.durations import Duration, seconds
from retoma._shared.errors import InvalidArgument, RunFailed
from retoma._shared.names import check_name
from retoma.v1 import run_service_pb2 as service
from retoma.v1.history_pb2 import STATUS_COMPLETED

R = TypeVar("R")
T = TypeVar("T")
U = TypeVar("U")


def result_of(outcome: service.RunOutcome, codec: Codec | None) -> Any:
    if outcome.status != STATUS_COMPLETED:
        raise exception_for(outcome.failure, RunFailed)
    if codec is None:
        return untyped(outcome.result)
    return codec.decode(body_of(outcome.result), f"the result of run {outcome.id!r}")


class Run(Generic[R]):
    """Refers to one run. A `Client` makes it, and any number may exist for the same run."""

    def __init__(
        self,
        connection: Connection,
        id: str,
        codec: Codec | None = None,
        *,
        created: bool = False,
        execution: str = "",
    ) -> None:
        self.id = id
        # Whether the call that returned this handle made the run.
        self.created = created
        self._connection = connection
        self._codec = codec
        # What a start made or joined. Its result and streams stay its own if the id is restarted.
        self._execution = execution

    def __repr__(self) -> str:
        return f"<Run {self.id}>"

    async def result(self) -> R:
        """Wait for the run to end, through any outage, and return its result.

        Raises `RunFailed`, `DeadlineExceeded` or `RunCancelled` if it did not complete.
        """
        request = service.RunRequest(
            id=self.id, request_id=token_hex(12), execution=self._execution, follow_reuse=True
        )
        outcome = await self._connection.call("Result", request, forever=True)
        return cast(R, result_of(outcome, self._codec))

    @overload
    def stream(
        self, name: str = "default", after: int | Literal["end"] | None = None, *, type: type[T]
    ) -> AsyncGenerator[Chunk[T], None]: ...
    @overload
    def stream(
        self, name: str = "default", after: int | Literal["end"] | None = None, *, type: Any = Any
    ) -> AsyncGenerator[Chunk[Any], None]: ...
    async def stream(
        self, name: str = "default", after: int | Literal["end"] | None = None, *, type: Any = Any
    ) -> AsyncGenerator[Chunk[Any], None]:
        """Yield the stream's chunks past the offset `after`, as they arrive.

        With `after="end"`, it yields only what is emitted once the iteration has begun. It ends, or
        raises, as `result()` would.
        """
        execution = self._execution
        if after == "end":
            asked = service.RunRequest(id=self.id, execution=execution, follow_reuse=True)
            described = await self._connection.call("Describe", asked)
            after, execution = described.chunks, described.execution
        codec = codec_for(type)
        request = service.StreamRequest(
            id=self.id,
            name=check_name(name, "the stream's name"),
            after=checked_offset(after),
            execution=execution,
            follow_reuse=True,
            request_id=token_hex(12),
        )
        async with aclosing(pages_of(self._connection, "Stream", request)) as pages:
            async for page in pages:
                for chunk in page.chunks:
                    yield chunk_of(chunk, codec, self.id)
                if page.HasField("outcome") and page.outcome.status != STATUS_COMPLETED:
                    raise exception_for(page.outcome.failure, RunFailed)

    @overload
    async def signal(
        self, signal: Signal[bool], /, *, key: str | None = None, since: datetime | None = None
    ) -> None: ...
    @overload
    async def signal(
        self,
        signal: Signal[T],
        payload: T,
        *,
        key: str | None = None,
        since: datetime | None = None,
    ) -> None: ...
    @overload
    async def signal(
        self,
        signal: str,
        payload: Any = True,
        *,
        key: str | None = None,
        since: datetime | None = None,
    ) -> None: ...
    async def signal(
        self,
        signal: Signal[Any] | str,
        payload: Any = True,
        *,
        key: str | None = None,
        since: datetime | None = None,
    ) -> None:
        """Send the run a signal, and return once it is durable.

        A signal whose `key` the run's id has already seen is dropped.

        With an `Approval`'s `since`, it answers that very wait, or raises `HookClosed`.
        """
        name, data = encode_signal(signal, payload)
        request = service.SignalRequest(
            id=self.id,
            name=name,
            payload=payload_of(data),
            key="" if key is None else check_name(key, "the signal's key"),
            since=since_of(since),
            request_id=token_hex(12),
        )
        await self._connection.call("Signal", request)

    @overload
    async def update(
        self,
        update: Update[T, U],
        payload: T,
        *,
        key: str | None = None,
        deadline: Duration | None = None,
    ) -> U: ...
    @overload
    async def update(
        self,
        update: str,
        payload: Any = True,
        *,
        key: str | None = None,
        deadline: Duration | None = None,
    ) -> Any: ...
    async def update(
        self,
        update: Update[Any, Any] | str,
        payload: Any = True,
        *,
        key: str | None = None,
        deadline: Duration | None = None,
    ) -> Any:
        """Send the run an update, and return its handler's result.

        A repeated `key` gets the same reply. `deadline` bounds the handler and all below it, and so
        does the caller's time left. Raises `UpdateFailed` or `DeadlineExceeded`.
        """
        request = replies.update_request(self.id, update, payload, key)
        return replies.result_of(await replies.ask(self._connection, request, deadline), update)

    @overload
    async def start_update(
        self,
        update: Update[T, U],
        payload: T,
        *,
        key: str | None = None,
        deadline: Duration | None = None,
    ) -> Reply[U]: ...
    @overload
    async def start_update(
        self,
        update: str,
        payload: Any = True,
        *,
        key: str | None = None,
        deadline: Duration | None = None,
    ) -> Reply[Any]: ...
    async def start_update(
        self,
        update: Update[Any, Any] | str,
        payload: Any = True,
        *,
        key: str | None = None,
        deadline: Duration | None = None,
    ) -> Reply[Any]:
        """Send the run an update, and return a handle on its reply once it is durable.

        Raises `RunClosed` if the run takes no more.
        """
        request = replies.update_request(self.id, update, payload, key)
        await replies.begin(self._connection, request, deadline)
        return self.reply(request.key, update if isinstance(update, Update) else None)

    @overload
    def reply(self, key: str, update: None = None) -> Reply[Any]: ...
    @overload
    def reply(self, key: str, update: Update[Any, U]) -> Reply[U]: ...
    def reply(self, key: str, update: Update[Any, Any] | None = None) -> Reply[Any]:
        """Return a handle on the reply with this key. With `update`, its result has that type."""
        return Reply(self._connection, self.id, check_name(key, "the update's key"), update)

    @overload
    async def query(self, query: Query[T], argument: Any = ...) -> T: ...
    @overload
    async def query(self, query: str, argument: Any = ...) -> Any: ...
    async def query(self, query: Query[Any] | str, argument: Any = ...) -> Any:
        """Read the run's state, as of all that it has accepted so far."""
        if isinstance(query, str):
            query = Query(query)
        given = None if argument is ... else payload_of(query._encode(argument))
        request = service.QueryRequest(id=self.id, name=query.name, argument=given)
        answer = (await self._connection.call("Query", request)).result
        return codec_for(query.type).decode(body_of(answer), f"the answer to query {query.name!r}")

    async def cancel(self, reason: str = "") -> None:
        """Stop the run and all below it, and let it clean up. Does nothing if it has ended."""
        await self._stop("Cancel", reason)

    async def terminate(self, reason: str = "") -> None:
        """End the run and all below it at once, and cut any cleanup that is under way."""
        await self._stop("Terminate", reason)

    async def _stop(self, method: str, reason: str) -> None:
        request = service.CancelRequest(
            id=self.id, reason=clip(reason, 1000), request_id=token_hex(12)
        )
        await self._connection.call(method, request)

    async def retry(
        self,
        *,
        step: int | None = None,
        deadline: Duration | None = None,
        budget: Budget | None = None,
    ) -> bool:
        """Take a failed, timed-out or blocked run on, and return whether it needed that.

        It keeps its id, and every result, signal, answer and idempotency key. If its code ran steps
        after the failure, `step` must name the first to run afresh. By default it gets as long a
        `deadline` as it had. A `budget` replaces the run's own, and what is spent still counts.
        """
        request = service.RetryRequest(
            id=self.id,
            step=0 if step is None else _check_count(step, "step"),
            deadline=None if deadline is None else seconds(deadline, "deadline"),
            budget=None if budget is None else budget_message(budget),
            request_id=token_hex(12),
        )
        return bool((await self._connection.call("Retry", request)).retried)

    async def delete(self, *, tree: bool = False) -> None:
        """Delete the ended run and its history for good, and with `tree` its descendants too.

        Its id can then be used again.
        """
        described = await self._connection.call("Describe", service.RunRequest(id=self.id))
        request = service.DeleteRequest(id=self.id, execution=described.execution, tree=tree)
        await self._connection.call("Delete", request)

    async def fork(
        self, step: int | None = None, *, id: str | None = None, new_keys: bool = False
    ) -> "Run[R]":
        """Start a new run that reuses the results before `step`, by default the last that failed.

        A step whose name and input are unchanged keeps its idempotency key, unless `new_keys`.
        """
        request = service.ForkRequest(
            id=self.id,
            step=0 if step is None else step or -1,
            new_id="" if id is None else check_name(id, "the new id"),
            new_keys=new_keys,
            request_id=token_hex(12),
        )
        forked = await self._connection.call("Fork", request)
        # Only an earlier try of this very call can have made a generated id.
        created = forked.created or id is None
        return Run(
            self._connection, forked.id, self._codec, created=created, execution=forked.execution
        )

    async def describe(self) -> RunDescription:
        """Return the run's status, its input and result, and what it is waiting for."""
        return description_of(
            await self._connection.call("Describe", service.RunRequest(id=self.id))
        )

    async def step_input(self, step: int) -> list[Any]:
        """Return the arguments that the activity at this step was given, as plain JSON values."""
        request = service.StepInputRequest(id=self.id, step=_check_count(step, "step"))
        return list(map(untyped, (await self._connection.call("StepInput", request)).args))

    async def history(self, *, execution: int | None = None) -> list[HistoryEvent]:
        """Return every event since the run began, was retried or last continued as new.

        `execution` picks an earlier one of this id, counted from 1.
        """
        events: list[HistoryEvent] = []
        request = service.HistoryRequest(id=self.id)
        if execution is not None:
            request.execution = _check_count(execution, "execution")
        while True:
            page = await self._connection.call("History", request)
            events += [event for record in page.records for event in events_of(record)]
            if not page.more:
                return events
            request.start = page.next


def _check_count(number: int, what: str) -> int:
    if type(number) is not int or not 0 < number < 2**63:
        raise InvalidArgument(f"{what} is {number!r:.40}: {what}s count from 1")
    return number
