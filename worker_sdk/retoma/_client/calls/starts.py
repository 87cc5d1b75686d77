"""Defines the calls that start a run."""

from collections.abc import Callable, Coroutine, Mapping
from typing import Any, TypeVar, TypeVarTuple, overload

from retoma._authoring.budgets import Budget
from retoma._authoring.signals import Signal, encode_signal
from retoma._authoring.updates import Update, encode_update
from retoma._client.calls.base import Calls
from retoma._client.executing import execute
from retoma._client.run import Run, result_of
from retoma._client.starting import start_request
from retoma._client.usage import require_budgets
from retoma._payloads.wire import payload_of
from retoma._replay.attempt import current_activity
from retoma._shared.durations import Duration, seconds
from retoma._shared.enums import (
    IfEnded,
    check_choice,
)
from retoma._shared.errors import InvalidArgument
from retoma._shared.names import check_name
from retoma.v1 import run_service_pb2 as service

R = TypeVar("R")
Ts = TypeVarTuple("Ts")

SignalWithStart = Signal[bool] | tuple[Signal[Any] | str, Any]
UpdateWithStart = tuple[Update[Any, Any] | str, Any]


class StartCalls(Calls):
    """Starts runs, and waits for them."""

    @overload
    async def start(
        self,
        workflow: Callable[[*Ts], Coroutine[Any, Any, R]],
        *args: *Ts,
        id: str | None = None,
        deadline: Duration | None = None,
        delay: Duration | None = None,
        labels: Mapping[str, str] | None = None,
        signal: SignalWithStart | None = None,
        update: UpdateWithStart | None = None,
        abandon_after: Duration | None = None,
        queue: str | None = None,
        priority: int | None = None,
        fairness_key: str | None = None,
        budget: Budget | None = None,
        if_ended: IfEnded = "reuse",
        key: str | None = None,
    ) -> Run[R]: ...
    @overload
    async def start(
        self,
        workflow: str,
        *args: Any,
        id: str | None = None,
        deadline: Duration | None = None,
        delay: Duration | None = None,
        labels: Mapping[str, str] | None = None,
        signal: SignalWithStart | None = None,
        update: UpdateWithStart | None = None,
        abandon_after: Duration | None = None,
        queue: str | None = None,
        priority: int | None = None,
        fairness_key: str | None = None,
        budget: Budget | None = None,
        if_ended: IfEnded = "reuse",
        key: str | None = None,
    ) -> Run[Any]: ...
    async def start(  # type: ignore[misc]
        self,
        workflow: Any,
        *args: Any,
        id: str | None = None,
        deadline: Duration | None = None,
        delay: Duration | None = None,
        labels: Mapping[str, str] | None = None,
        signal: SignalWithStart | None = None,
        update: UpdateWithStart | None = None,
        abandon_after: Duration | None = None,
        queue: str | None = None,
        priority: int | None = None,
        fairness_key: str | None = None,
        budget: Budget | None = None,
        if_ended: IfEnded = "reuse",
        key: str | None = None,
    ) -> Run[Any]:
        """Start a run, and return its handle once the run is durable.

        Repeating the call with the same id and input gives the same run. While work waits, that of
        `priority` 1 goes first and 5 last, and backlogs with different `fairness_key`s take turns.
        `budget` limits what the run and all below it may use.

        With `if_ended="restart"`, a fresh run takes over the id of one that has ended. A repeat
        under the same `key` restarts nothing, and does not deliver the `signal` or the `update`
        again. An update needs a key, by which `run.reply` finds its reply.
        """
        request, codec = start_request(
            workflow, args, id, deadline, labels, queue, priority, fairness_key, budget
        )
        _say_how_to_repeat(request, if_ended, key)
        if delay is not None:
            request.delay = seconds(delay, "delay")
        if abandon_after is not None:
            request.abandon_after = seconds(abandon_after, "abandon_after")
        if signal is not None:
            pair = signal if isinstance(signal, tuple) else (signal, True)
            request.signal, data = encode_signal(*pair)
            request.signal_payload.CopyFrom(payload_of(data))
        if update is not None:
            if not isinstance(update, tuple) or len(update) != 2:
                raise InvalidArgument("update must be a pair, as in update=(ask, message)")
            request.update, data = encode_update(*update)
            request.update_payload.CopyFrom(payload_of(data))
        if request.HasField("budget"):
            await require_budgets(self._connection)
        started = await self._connection.call("Start", request)
        if update is not None and not started.updated:
            raise InvalidArgument("this server has no updates, and dropped this one: upgrade it")
        return Run(
            self._connection,
            started.id,
            codec,
            created=started.created,
            execution=started.execution,
        )

    @overload
    async def execute(
        self,
        workflow: Callable[[*Ts], Coroutine[Any, Any, R]],
        *args: *Ts,
        id: str | None = None,
        deadline: Duration | None = None,
        abandon_after: Duration | None = 0,
        labels: Mapping[str, str] | None = None,
        queue: str | None = None,
        priority: int | None = None,
        fairness_key: str | None = None,
        budget: Budget | None = None,
        if_ended: IfEnded = "reuse",
        key: str | None = None,
    ) -> R: ...
    @overload
    async def execute(
        self,
        workflow: str,
        *args: Any,
        id: str | None = None,
        deadline: Duration | None = None,
        abandon_after: Duration | None = 0,
        labels: Mapping[str, str] | None = None,
        queue: str | None = None,
        priority: int | None = None,
        fairness_key: str | None = None,
        budget: Budget | None = None,
        if_ended: IfEnded = "reuse",
        key: str | None = None,
    ) -> Any: ...
    async def execute(  # type: ignore[misc]
        self,
        workflow: Any,
        *args: Any,
        id: str | None = None,
        deadline: Duration | None = None,
        abandon_after: Duration | None = 0,
        labels: Mapping[str, str] | None = None,
        queue: str | None = None,
        priority: int | None = None,
        fairness_key: str | None = None,
        budget: Budget | None = None,
        if_ended: IfEnded = "reuse",
        key: str | None = None,
    ) -> Any:
        """Start a run and wait for it. If the caller goes, it is cancelled after `abandon_after`.

        In an activity or behind `DeadlineMiddleware`, the run gets no more than the time left.
        With `if_ended="restart"`, a repeat under the same `key` gets the first call's result.
        """
        request, codec = start_request(
            workflow, args, id, deadline, labels, queue, priority, fairness_key, budget
        )
        if key is not None and id is None:
            raise InvalidArgument("a key is that of a restart of an id: give both, or no key")
        _say_how_to_repeat(request, if_ended, key)
        request.abandon_after = (
            -1 if abandon_after is None else seconds(abandon_after, "abandon_after")
        )
        if request.HasField("budget"):
            await require_budgets(self._connection)
        return result_of(await execute(self._connection, request), codec)


def _say_how_to_repeat(request: service.StartRequest, if_ended: IfEnded, key: str | None) -> None:
    if check_choice(if_ended, IfEnded, "if_ended") == "restart":
        request.if_ended = service.IF_ENDED_RESTART
        if (activity := current_activity.get()) is not None:
            request.by_run = activity.run_id
    if key is not None:
        request.key = check_name(key, "the key")
