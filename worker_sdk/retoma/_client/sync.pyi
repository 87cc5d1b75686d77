# Generated from Client and its handles by scripts/sync_types.py: run `make proto`.

from collections.abc import Callable, Coroutine, Generator, Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any, Generic, Literal, Self, overload

from retoma._authoring.budgets import Budget
from retoma._authoring.queries import Query
from retoma._authoring.signals import Signal
from retoma._authoring.updates import Update
from retoma._authoring.workflows import Workflow
from retoma._client.approvals import Approval, Decision
from retoma._client.bulk import BulkDescription, Erased
from retoma._client.calls.starts import SignalWithStart, Ts, UpdateWithStart
from retoma._client.run import R, T, U
from retoma._client.schedules import ScheduleDescription
from retoma._client.streams import Chunk
from retoma._client.transport import Tls
from retoma._client.usage import UsageTotal
from retoma._client.views import HistoryEvent, RunDescription, RunSummary
from retoma._shared.durations import Duration
from retoma._shared.enums import Action, ApprovalOrder, DecisionOutcome, IfEnded, Overlap, RunStatus

class SyncRun(Generic[R]):
    """A `Run` whose methods block. Made by a `SyncClient`."""

    id: str
    created: bool
    def cancel(self, reason: str = "") -> None:
        """Stop the run and all below it, and let it clean up. Does nothing if it has ended."""
    def delete(self, *, tree: bool = False) -> None:
        """Delete the ended run and its history for good, and with `tree` its descendants too.

        Its id can then be used again.
        """
    def describe(self) -> RunDescription:
        """Return the run's status, its input and result, and what it is waiting for."""
    def fork(
        self, step: int | None = None, *, id: str | None = None, new_keys: bool = False
    ) -> SyncRun[R]:
        """Start a new run that reuses the results before `step`, by default the last that failed.

        A step whose name and input are unchanged keeps its idempotency key, unless `new_keys`.
        """
    def history(self, *, execution: int | None = None) -> list[HistoryEvent]:
        """Return every event since the run began, was retried or last continued as new.

        `execution` picks an earlier one of this id, counted from 1.
        """
    @overload
    def query(self, query: Query[T], argument: Any = ...) -> T:
        """Read the run's state, as of all that it has accepted so far."""
    @overload
    def query(self, query: str, argument: Any = ...) -> Any:
        """Read the run's state, as of all that it has accepted so far."""
    @overload
    def reply(self, key: str, update: None = None) -> SyncReply[Any]:
        """Return a handle on the reply with this key. With `update`, its result has that type."""
    @overload
    def reply(self, key: str, update: Update[Any, U]) -> SyncReply[U]:
        """Return a handle on the reply with this key. With `update`, its result has that type."""
    def result(self) -> R:
        """Wait for the run to end, through any outage, and return its result.

        Raises `RunFailed`, `DeadlineExceeded` or `RunCancelled` if it did not complete.
        """
    def retry(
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
    @overload
    def signal(
        self, signal: Signal[bool], /, *, key: str | None = None, since: datetime | None = None
    ) -> None:
        """Send the run a signal, and return once it is durable.

        A signal whose `key` the run's id has already seen is dropped.

        With an `Approval`'s `since`, it answers that very wait, or raises `HookClosed`.
        """
    @overload
    def signal(
        self,
        signal: Signal[T],
        payload: T,
        *,
        key: str | None = None,
        since: datetime | None = None,
    ) -> None:
        """Send the run a signal, and return once it is durable.

        A signal whose `key` the run's id has already seen is dropped.

        With an `Approval`'s `since`, it answers that very wait, or raises `HookClosed`.
        """
    @overload
    def signal(
        self,
        signal: str,
        payload: Any = True,
        *,
        key: str | None = None,
        since: datetime | None = None,
    ) -> None:
        """Send the run a signal, and return once it is durable.

        A signal whose `key` the run's id has already seen is dropped.

        With an `Approval`'s `since`, it answers that very wait, or raises `HookClosed`.
        """
    @overload
    def start_update(
        self,
        update: Update[T, U],
        payload: T,
        *,
        key: str | None = None,
        deadline: Duration | None = None,
    ) -> SyncReply[U]:
        """Send the run an update, and return a handle on its reply once it is durable.

        Raises `RunClosed` if the run takes no more.
        """
    @overload
    def start_update(
        self,
        update: str,
        payload: Any = True,
        *,
        key: str | None = None,
        deadline: Duration | None = None,
    ) -> SyncReply[Any]:
        """Send the run an update, and return a handle on its reply once it is durable.

        Raises `RunClosed` if the run takes no more.
        """
    def step_input(self, step: int) -> list[Any]:
        """Return the arguments that the activity at this step was given, as plain JSON values."""
    @overload
    def stream(
        self, name: str = "default", after: int | Literal["end"] | None = None, *, type: type[T]
    ) -> Generator[Chunk[T]]:
        """Yield the stream's chunks past the offset `after`, as they arrive.

        With `after="end"`, it yields only what is emitted once the iteration has begun. It ends, or
        raises, as `result()` would.
        """
    @overload
    def stream(
        self, name: str = "default", after: int | Literal["end"] | None = None, *, type: Any = Any
    ) -> Generator[Chunk[Any]]:
        """Yield the stream's chunks past the offset `after`, as they arrive.

        With `after="end"`, it yields only what is emitted once the iteration has begun. It ends, or
        raises, as `result()` would.
        """
    def terminate(self, reason: str = "") -> None:
        """End the run and all below it at once, and cut any cleanup that is under way."""
    @overload
    def update(
        self,
        update: Update[T, U],
        payload: T,
        *,
        key: str | None = None,
        deadline: Duration | None = None,
    ) -> U:
        """Send the run an update, and return its handler's result.

        A repeated `key` gets the same reply. `deadline` bounds the handler and all below it, and so
        does the caller's time left. Raises `UpdateFailed` or `DeadlineExceeded`.
        """
    @overload
    def update(
        self,
        update: str,
        payload: Any = True,
        *,
        key: str | None = None,
        deadline: Duration | None = None,
    ) -> Any:
        """Send the run an update, and return its handler's result.

        A repeated `key` gets the same reply. `deadline` bounds the handler and all below it, and so
        does the caller's time left. Raises `UpdateFailed` or `DeadlineExceeded`.
        """

class SyncReply(Generic[R]):
    """A `Reply` whose methods block. Made by a `SyncRun`."""

    key: str
    def cancel(self) -> None:
        """Stop the handler and all below it, unless it has ended. The run goes on."""
    def result(self) -> R:
        """Wait for the handler, through any outage, and return its result.

        Raises `UpdateFailed` if there is none, or `DeadlineExceeded`.
        """
    @overload
    def stream(
        self, name: str = "default", after: int | None = None, *, type: type[T]
    ) -> Generator[Chunk[T]]:
        """Yield what the handler and its steps emit, past the offset `after`.

        It ends, or raises, as `result()` would.
        """
    @overload
    def stream(
        self, name: str = "default", after: int | None = None, *, type: Any = Any
    ) -> Generator[Chunk[Any]]:
        """Yield what the handler and its steps emit, past the offset `after`.

        It ends, or raises, as `result()` would.
        """
    def ui_stream(self) -> Generator[str]:
        """Yield the reply from its start, as server-sent events for the AI SDK in a browser.

        A reply that fails or is stopped says so in the events, without any detail.
        """

class SyncSchedule(Generic[R]):
    """A `Schedule` whose methods block. Made by a `SyncClient`."""

    id: str
    def delete(self) -> None:
        """Delete the schedule, if it exists. The runs that it has started go on."""
    def describe(self) -> ScheduleDescription:
        """Return the schedule's settings, its next time and its counts."""
    def pause(self) -> None:
        """Stop starting runs. Those that have started go on."""
    def resume(self) -> None:
        """Fire again from its next time on. The times that passed meanwhile are not made up."""
    def trigger(self) -> SyncRun[R]:
        """Start a run now, paused or not. Raises `RunExists` where the policy says to skip."""

class SyncBulk:
    """A `Bulk` whose methods block. Made by a `SyncClient`."""

    id: str
    def confirm(self) -> BulkDescription:
        """Let a draft begin, on the runs that it has counted."""
    def describe(self) -> BulkDescription:
        """Return its counts so far."""
    def result(self) -> BulkDescription:
        """Wait until it has finished or is stopped, and return its counts."""
    def stop(self) -> BulkDescription:
        """Leave alone the runs that it has not reached."""

class SyncClient:
    """A `Client` whose methods block, for Django, Flask and scripts. Threads may share one."""
    def __init__(
        self,
        address: str | None = None,
        *,
        token: str | None = None,
        namespace: str | None = None,
        tls: Tls = None,
        patience: Duration = 30,
    ) -> None: ...
    def approvals(
        self,
        *,
        run_id: str | None = None,
        workflow: Workflow[..., Any] | str | None = None,
        labels: Mapping[str, str] | None = None,
        search: str | None = None,
        mine: bool = False,
        order: ApprovalOrder = "oldest",
    ) -> Iterator[Approval]:
        """Yield the open hooks and signal waits that this client may answer.

        `search` has words to find in the run's id and labels, the prompt or the data. With `mine`,
        only the hooks whose `allow` names this client's token are given.
        """
    def bulk(
        self,
        action: Action,
        *,
        status: RunStatus | str | Iterable[RunStatus | str] | None = None,
        workflow: Workflow[..., Any] | str | None = None,
        labels: Mapping[str, str] | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        reason: str = "",
        rate: float | None = None,
        tree: bool = False,
        draft: bool = False,
    ) -> SyncBulk:
        """Have the server retry, cancel, terminate or delete the runs that fit all the filters now.

        It acts on `rate` runs a second. A `draft` only counts them, until it is confirmed.
        With `tree`, a deletion takes their descendants too.
        """
    def bulks(self) -> Iterator[BulkDescription]:
        """Yield the newest 1,000 bulk operations, newest first."""
    def close(self) -> None:
        """Close the connection. Calls in progress fail, as if their caller had hung up."""
    def decisions(
        self,
        *,
        run_id: str | None = None,
        workflow: Workflow[..., Any] | str | None = None,
        labels: Mapping[str, str] | None = None,
        search: str | None = None,
        mine: bool = False,
        outcome: DecisionOutcome | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> Iterator[Decision]:
        """Yield who answered what and when, and what expired or was closed, newest first.

        The record outlasts the runs. With `mine`, only this client's own answers are given.
        """
    def erase(self, *, labels: Mapping[str, str]) -> Erased:
        """End and delete the runs, events and schedules that have all these labels, for good.

        The runs' descendants, forks and earlier executions go too. It returns once all is gone.
        """
    @overload
    def execute(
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
    ) -> R:
        """Start a run and wait for it. If the caller goes, it is cancelled after `abandon_after`.

        In an activity or behind `DeadlineMiddleware`, the run gets no more than the time left.
        With `if_ended="restart"`, a repeat under the same `key` gets the first call's result.
        """
    @overload
    def execute(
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
    ) -> Any:
        """Start a run and wait for it. If the caller goes, it is cancelled after `abandon_after`.

        In an activity or behind `DeadlineMiddleware`, the run gets no more than the time left.
        With `if_ended="restart"`, a repeat under the same `key` gets the first call's result.
        """
    def get_bulk(self, id: str) -> SyncBulk:
        """Return a handle on an existing bulk operation."""
    def get_schedule(self, id: str) -> SyncSchedule[Any]:
        """Return a handle on an existing schedule."""
    @overload
    def publish(
        self,
        signal: Signal[bool],
        /,
        *,
        key: str | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> int:
        """Store an event, and say how many waits it ended. A repeated `key` gets the same reply."""
    @overload
    def publish(
        self,
        signal: Signal[R],
        payload: R,
        *,
        key: str | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> int:
        """Store an event, and say how many waits it ended. A repeated `key` gets the same reply."""
    @overload
    def publish(
        self,
        signal: str,
        payload: Any = True,
        *,
        key: str | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> int:
        """Store an event, and say how many waits it ended. A repeated `key` gets the same reply."""
    def resume(
        self,
        token: str,
        payload: Any = True,
        *,
        on_behalf_of: str | None = None,
        key: str | None = None,
        since: datetime | None = None,
    ) -> SyncRun[Any]:
        """Answer a hook. Raises `HookClosed`, saying what happened, if it is not open.

        A repeat with the same `key` gets the first reply, and answers no later hook. With an
        `Approval`'s `since`, only that very hook is answered.
        """
    @overload
    def run(self, id: str) -> SyncRun[Any]:
        """Return a handle on an existing run. With `workflow`, its result has the declared type."""
    @overload
    def run(self, id: str, workflow: Workflow[..., R]) -> SyncRun[R]:
        """Return a handle on an existing run. With `workflow`, its result has the declared type."""
    def runs(
        self,
        *,
        status: RunStatus | str | Iterable[RunStatus | str] | None = None,
        workflow: Workflow[..., Any] | str | None = None,
        labels: Mapping[str, str] | None = None,
        parent: str | None = None,
    ) -> Iterator[RunSummary]:
        """Yield the runs that fit all the filters, newest first."""
    @overload
    def schedule(
        self,
        id: str,
        workflow: Callable[[*Ts], Coroutine[Any, Any, R]],
        *args: *Ts,
        cron: str,
        timezone: str = "UTC",
        overlap: Overlap = "skip",
        deadline: Duration | None = None,
        labels: Mapping[str, str] | None = None,
        queue: str | None = None,
        priority: int | None = None,
        fairness_key: str | None = None,
        budget: Budget | None = None,
    ) -> SyncSchedule[R]:
        """Create or update a schedule. Repeating the call changes nothing, and never unpauses."""
    @overload
    def schedule(
        self,
        id: str,
        workflow: str,
        *args: Any,
        cron: str,
        timezone: str = "UTC",
        overlap: Overlap = "skip",
        deadline: Duration | None = None,
        labels: Mapping[str, str] | None = None,
        queue: str | None = None,
        priority: int | None = None,
        fairness_key: str | None = None,
        budget: Budget | None = None,
    ) -> SyncSchedule[Any]:
        """Create or update a schedule. Repeating the call changes nothing, and never unpauses."""
    def schedules(self) -> Iterator[ScheduleDescription]:
        """Yield all schedules, in the order of their ids."""
    @overload
    def start(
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
    ) -> SyncRun[R]:
        """Start a run, and return its handle once the run is durable.

        Repeating the call with the same id and input gives the same run. While work waits, that of
        `priority` 1 goes first and 5 last, and backlogs with different `fairness_key`s take turns.
        `budget` limits what the run and all below it may use.

        With `if_ended="restart"`, a fresh run takes over the id of one that has ended. A repeat
        under the same `key` restarts nothing, and does not deliver the `signal` or the `update`
        again. An update needs a key, by which `run.reply` finds its reply.
        """
    @overload
    def start(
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
    ) -> SyncRun[Any]:
        """Start a run, and return its handle once the run is durable.

        Repeating the call with the same id and input gives the same run. While work waits, that of
        `priority` 1 goes first and 5 last, and backlogs with different `fairness_key`s take turns.
        `budget` limits what the run and all below it may use.

        With `if_ended="restart"`, a fresh run takes over the id of one that has ended. A repeat
        under the same `key` restarts nothing, and does not deliver the `signal` or the `update`
        again. An update needs a key, by which `run.reply` finds its reply.
        """
    def usage(
        self,
        by: str | Iterable[str] = (),
        *,
        run_id: str | None = None,
        workflow: Workflow[..., Any] | str | None = None,
        labels: Mapping[str, str] | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> list[UsageTotal]:
        """Total what attempts have used, the dearest group first.

        `by` is any of "workflow", "activity", "model", "day" and "label:NAME". With `run_id`, only
        that run's tree counts, and it can also be grouped by "step" and "child".
        """
    def __enter__(self) -> Self: ...
    def __exit__(self, *_: object) -> None: ...
