"""Delivers outbox messages at least once, and in order from one run to another."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress

from retoma._shared.errors import (
    InvalidArgument,
    LimitExceeded,
    RetomaError,
    RunClosed,
    RunExists,
    RunNotFound,
    Unavailable,
)
from retoma.v1.storage_pb2 import Message, RetrySpan, RunState
from retoma_server.core import children, repeats, retry_spans, signals, steps
from retoma_server.core.blocking import Stall
from retoma_server.core.cancel import Cancel
from retoma_server.core.decision import Operation
from retoma_server.core.reopening import Look
from retoma_server.core.run import Changes, Run
from retoma_server.core.starting import Create
from retoma_server.engine import retrying
from retoma_server.engine.jobs import UNSTORABLE_PAUSE, Job
from retoma_server.engine.runtime import Runtime
from retoma_server.engine.service import Service
from retoma_server.engine.services.events import Events
from retoma_server.engine.tasks import RETRY_PAUSE, log
from retoma_server.store.base import Found

# A message this old has been left by its server, or will soon be.
_ABANDONED_AFTER = 2.0
_DELETE_PAUSE = 0.05
# The answers that settle a message. After any other error it is tried again.
_REFUSALS = (RunNotFound, RunClosed, RunExists, LimitExceeded, InvalidArgument)
_SUBJECTS = {
    "start": "The start of a child",
    "resume": "The retry of a child",
    "outcome": "A child's outcome",
    "signal": "A signal to another run",
    "cancel": "A cancel for another run",
    "look_back": "An event",
}


class OutboxRelay(Service):
    """Applies each committed message to the run that it is for, and then deletes it."""

    def __init__(self, runtime: Runtime, events: Events) -> None:
        self._runtime = runtime
        self._store = runtime.store.runs
        self._committer = runtime.committer
        self._tasks = runtime.tasks
        self._events = events
        self._routes: dict[tuple[bytes, str], deque[tuple[int, Message]]] = {}
        self._known: set[tuple[bytes, int]] = set()
        self._delivered: list[tuple[bytes, int]] = []
        # Messages that may have been tried before. One whose sender was told no stays refused.
        self._doubtful: set[tuple[bytes, int]] = set()
        # Checks a signal from one run to another as a caller's would be, given the namespace.
        self.check_signal: Callable[[str, Found, signals.Send], Awaitable[None]] | None = None

    def start(self) -> None:
        self._delete_soon = self._tasks.when(self._delete, chore=True)
        self._runtime.effects.on_undelivered = self.carry
        self._tasks.every(self._runtime.config.heartbeat, self._recover)

    def on_commit(self, run: Run, changes: Changes) -> None:
        if changes.messages:
            self.carry(run.key, changes.messages, fresh=True)

    @property
    def busy(self) -> bool:
        return bool(self._routes)

    def carry(
        self, sender: bytes, messages: Iterable[tuple[int, Message]], *, fresh: bool = False
    ) -> None:
        """Deliver a run's messages. `fresh` ones have just been committed by this server."""
        for number, message in messages:
            if (sender, number) in self._known:
                continue
            self._known.add((sender, number))
            if not fresh:
                self._doubtful.add((sender, number))
            route = sender, message.target_id
            if route not in self._routes:
                self._routes[route] = deque()
                self._tasks.spawn(self._serve(route))
            self._routes[route].append((number, message))

    async def _recover(self) -> None:
        now = self._runtime.clock.now()
        for sender, number, body in await self._store.undelivered(now - _ABANDONED_AFTER):
            self.carry(sender, [(number, Message.FromString(body))])

    async def _serve(self, route: tuple[bytes, str]) -> None:
        sender, queue = route[0], self._routes[route]
        try:
            while queue:
                number, message = queue[0]
                await self._keep_trying(sender, number, message)
                queue.popleft()
                self._doubtful.discard((sender, number))
                self._delivered.append((sender, number))
                self._delete_soon()
        finally:
            del self._routes[route]
            self._known.difference_update((sender, number) for number, _ in queue)

    async def _keep_trying(self, sender: bytes, number: int, message: Message) -> None:
        # The run that cannot go on without this message.
        waiting = message.target if message.HasField("outcome") else sender
        stalled = False
        while True:
            try:
                await self._deliver(sender, number, message)
                break
            except Unavailable:
                await asyncio.sleep(RETRY_PAUSE)
            except Exception as error:
                log.exception("a message could not be delivered", to=message.target_id)
                reason = error if isinstance(error, RetomaError) else type(error).__name__
                what = _SUBJECTS.get(
                    message.WhichOneof("body") or "", "A message of a newer server"
                )
                stalled = True
                self._committer.submit(Job(waiting, Stall(f"{what} cannot be delivered: {reason}")))
                await asyncio.sleep(UNSTORABLE_PAUSE)
        if stalled:
            self._committer.submit(Job(waiting, Stall()))

    async def _deliver(self, sender: bytes, number: int, message: Message) -> None:
        if message.HasField("look_back"):
            with suppress(RunNotFound):
                await self._events.look_back(sender, message)
            return
        if message.step and (sender, number) in self._doubtful:
            try:
                if await self._committer.apply(Job(sender, children.IsDoneWith(number))):
                    return
            except RunNotFound:
                return  # a run is deleted only once its messages are delivered
        self._doubtful.add((sender, number))
        refusal = None
        try:
            await self._apply(sender, number, message)
        except _REFUSALS as error:
            refusal = steps.refusal(error)
        is_for_child = message.WhichOneof("body") in ("start", "resume")
        if message.step and (refusal or message.acknowledge or not is_for_child):
            delivered = children.Delivered(message, number, refusal)
            with suppress(RunNotFound):
                await self._committer.apply(Job(sender, delivered))

    async def _apply(self, sender: bytes, number: int, message: Message) -> None:
        operation: Operation[object]
        dedupe_key = f"m:{sender.hex()}:{repeats.request_id_of(message) or number}"
        unsettled: list[RetrySpan] = []
        if message.earlier_retries:
            unsettled = await self._committer.apply(Job(sender, retry_spans.Unsettled(message)))
        sent_by = repeats.Sender.of(sender, number, message, unsettled)
        match message.WhichOneof("body"):
            case "start":
                await self._start(message)
                return
            case "resume":
                await retrying.resume_child(self._runtime, message)
                return
            case "outcome":
                operation = children.ChildEnded(
                    sender, message.outcome, message.at, message.retries, number
                )
            case "cancel" if message.target:
                operation = Cancel(message.cancel, message.at, message.retries)
            case "cancel":
                lasting_key = repeats.lasting(dedupe_key)
                operation = Cancel(message.cancel, message.at, None, lasting_key, sent_by)
            case "signal":
                signal = message.signal
                operation = signals.Send(signal.name, signal.payload, dedupe_key, signal.actor)
                operation.sender = sent_by
            case _:
                raise RetomaError("this server does not know its kind, and must be upgraded")

        async def deliver(found: Found) -> None:
            if isinstance(operation, signals.Send) and self.check_signal is not None:
                await self.check_signal(message.namespace, found, operation)
            await self._runtime.apply(found.key, operation, size=message.ByteSize())

        if message.target:
            await self._runtime.apply(message.target, operation, size=message.ByteSize())
        else:
            await self._runtime.by_id(message.namespace, message.target_id, deliver)

    async def _start(self, message: Message) -> None:
        create = Create(message.start.start, inherited=message.start.state)
        size, header = message.ByteSize(), message.start.state
        if not header.lineage:  # it was sent by 0.1.0
            header.lineage = await self._runtime.store.usage.lineage(header.parent) + message.target
        while not await self._committer.apply(Job(message.target, create, size=size)):
            found = await self._store.find(message.namespace, message.target_id)
            if found is None or found.key == message.target:
                return
            if await self._store.get(message.target) is not None:
                return  # it was started before, and its id has been taken over since
            create.take_over(found.key, *await self._forerunner(found.key, message))

    async def _forerunner(self, key: bytes, message: Message) -> tuple[RunState, int]:
        """Return the run that has a child's id, with its version, if the child may take that."""
        state, version, *_ = await self._runtime.apply(key, Look())
        if children.is_forerunner(state, message.start):
            if state.closed_at:
                return state, version
            parent = await self._store.get(state.parent)
            if state.cancel_stage or (
                state.depth and parent is not None and parent.state.closed_at
            ):
                raise Unavailable(f"run {state.id!r} is still stopping")
        raise RunExists(
            f"another run has the id {message.target_id!r}: give the child an id of its own, "
            "or none"
        )

    async def _delete(self) -> None:
        await asyncio.sleep(_DELETE_PAUSE)
        if delivered := self._delivered[:]:
            await self._store.delivered(delivered)
            del self._delivered[: len(delivered)]
            self._known.difference_update(delivered)
