"""`Signal`, `Hook` and `Query`: how the world talks to a run."""

import asyncio
import inspect
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast, overload

from retoma._payloads.codec import Codec, codec_for, encode_loose
from retoma._payloads.encoded import as_encoded
from retoma._payloads.failures import clip
from retoma._payloads.matching import matcher
from retoma._payloads.wire import schema_text
from retoma._replay.context import in_this_context, require_instance
from retoma._replay.mailbox import Receiver
from retoma._replay.reading import read_message
from retoma._replay.rejections import rejection_of
from retoma._replay.steps import wait_for
from retoma._shared.durations import Duration, seconds
from retoma._shared.errors import HookTaken, InvalidArgument, InvalidPayload
from retoma._shared.names import check_name
from retoma.v1.history_pb2 import CHECK_TYPE, KIND_HOOK, Event, Failure, Options

if TYPE_CHECKING:
    from retoma._replay.instance import Instance

T = TypeVar("T")

LONGEST_PROMPT = 8000


def optional_seconds(value: Duration | None, name: str) -> float | None:
    return None if value is None else seconds(value, name)


class Signal(Generic[T]):
    """A named, typed message to a run. Signals are buffered until the code reads them."""

    @overload
    def __init__(self: "Signal[bool]", name: str) -> None: ...
    @overload
    def __init__(self, name: str, type: type[T]) -> None: ...
    @overload
    def __init__(self: "Signal[Any]", name: str, type: object) -> None: ...
    def __init__(self, name: str, type: object = bool) -> None:
        self.name = check_name(name, "the signal's name")
        self.type = type
        self._what = f"the payload of signal {name!r}"
        if _is_nullable(type):
            raise InvalidArgument(
                f"signal {name!r} has a type that allows None, which is what a timeout returns: "
                "wrap the value in a model"
            )

    def __repr__(self) -> str:
        return f"Signal({self.name!r})"

    @cached_property
    def _codec(self) -> Codec:
        return codec_for(self.type)

    @cached_property
    def _schema(self) -> str:
        return schema_text(self._codec)

    def _decode(self, data: bytes) -> T:
        value = self._codec.decode(data, self._what)
        if value is None:
            raise InvalidPayload(f"{self._what} is null, which is what a timeout returns")
        return cast(T, value)

    def on(self, handler: Callable[[T], object]) -> Callable[[T], object]:
        """Call `handler`, sync or async, with each signal that no `receive` is waiting for."""
        require_instance("Signal.on").mailbox.set_handler(self, handler)
        return handler

    async def receive(
        self,
        timeout: Duration | None = None,
        *,
        match: Mapping[str, Any] | Callable[[T], bool] | None = None,
        prompt: str = "",
    ) -> T | None:
        """The next signal, or None on timeout. `match` is a predicate, or paths and values."""
        instance = require_instance("Signal.receive")
        limit = optional_seconds(timeout, "timeout")
        until = 0.0 if limit is None else instance.turn_at + limit
        future = instance.loop.create_future()
        if callable(match) and instance.semantics >= 2:
            match = in_this_context(match)
        fits = matcher(match, self._codec)
        receiver = Receiver(
            self, fits, future, clip(prompt, LONGEST_PROMPT), until, callable(match)
        )
        instance.mailbox.add(receiver)
        try:
            received = await wait_for(instance, future, limit)
        except (asyncio.CancelledError, Exception):
            instance.mailbox.give_up(receiver)
            raise
        instance.mailbox.remove(receiver)
        return None if received is None else cast(T, received[1])

    def hook(
        self,
        token: str,
        *,
        prompt: str = "",
        expires: Duration | None = None,
        allow: Iterable[str] | None = None,
    ) -> "Hook[T]":
        """Ask one question under `token`. Raises `HookTaken` if that has an open owner."""
        names = [allow] if isinstance(allow, str) else list(allow or ())
        if allow is not None and not names:
            raise InvalidArgument(
                f"hook {token!r} allows nobody: name who may answer, or leave `allow` out"
            )
        options = Options(
            token=check_name(token, "the hook's token"),
            prompt=clip(prompt, LONGEST_PROMPT),
            allow=[check_name(name, "a name in allow") for name in names],
            schema=self._schema,
        )
        instance = require_instance("Signal.hook")
        return Hook(instance, self, options, optional_seconds(expires, "expires"))


@dataclass(frozen=True)
class Sender:
    """Who answered. `name` is authenticated; `on_behalf_of` is only that sender's word."""

    name: str
    on_behalf_of: str | None = None


class Hook(Generic[T]):
    """One question with one answer. `sender` is None until it is answered."""

    def __init__(
        self, instance: "Instance", signal: Signal[T], options: Options, expires: float | None
    ) -> None:
        self.token = options.token
        self.sender: Sender | None = None
        self._instance = instance
        self._signal = signal
        self._options = options
        self._until = None if expires is None else instance.turn_at + expires
        self._answer: T | None = None
        self._done = False
        # Why the server would not open it.
        self._refusal: Exception | None = None
        self._waiters: list[asyncio.Future[Any]] = []
        if (taken := self._open(expires)) is not None:
            raise taken

    async def receive(self, timeout: Duration | None = None) -> T | None:
        """The answer. None if the hook expires or is closed, or if only this wait times out."""
        limit = optional_seconds(timeout, "timeout")
        if not self._done:
            waiter = self._instance.loop.create_future()
            self._waiters.append(waiter)
            try:
                await wait_for(self._instance, waiter, limit)
            finally:
                self._waiters.remove(waiter)
        if self._refusal is not None:
            raise self._refusal
        return self._answer

    def close(self) -> None:
        """Refuse any answer from now on, and free the token."""
        if not self._done:
            require_instance("Hook.close").withdraw(self._step)
            self._release()
            self._finish()

    def _open(self, expires: float | None) -> HookTaken | None:
        instance, token = self._instance, self.token
        other = None if token in instance.tokens else instance.taken.get(token)
        owner = instance.start.id if token in instance.tokens else other
        refusal = None
        if (reused := instance.reused.get(instance.steps + 1)) is not None:
            refusal = reused.failure if reused.HasField("failure") else None
        elif owner is not None:
            message = f"hook token {token!r} belongs to an open hook of run {owner!r}"
            refusal = Failure(type="HookTaken", message=message, origin=other or "")
        self._step = instance.commands.issue(
            KIND_HOOK, self._signal.name, None, self._options, seconds=expires, failure=refusal
        )
        if (refusal := instance.commands.refusal_of_last(refusal)) is not None:
            return HookTaken(refusal.message)
        instance.tokens.add(token)
        instance.mailbox.hooks[self._step] = self._signal
        instance.expect(self._step).add_done_callback(self._ended)
        return None

    def _ended(self, future: "asyncio.Future[Event]") -> None:
        if self._done:
            return
        instance = self._instance
        self._release()
        event = Event() if future.cancelled() else future.result()
        if event.failure.type == InvalidArgument.__name__:
            self._refusal = InvalidArgument(event.failure.message)
        elif event.HasField("payload"):
            try:
                self._answer = read_message(instance, self._signal, event)
                self.sender = Sender(event.actor, event.on_behalf_of or None)
            except InvalidPayload as refusal:
                # The server has closed the hook on this answer, so the question is asked again.
                self._options.rejection.CopyFrom(rejection_of(event, refusal))
                self._options.since = event.started_at
                left = None if self._until is None else max(0.0, self._until - instance.turn_at)
                self._refusal = self._open(left)
                if self._refusal is None:
                    return
        self._finish()

    def _release(self) -> None:
        self._instance.tokens.discard(self.token)
        self._instance.mailbox.hooks.pop(self._step, None)

    def _finish(self) -> None:
        self._done = True
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)


class Query(Generic[T]):
    """A named, typed way to read a run's state. It records nothing."""

    @overload
    def __init__(self, name: str, type: type[T]) -> None: ...
    @overload
    def __init__(self: "Query[Any]", name: str, type: object = Any) -> None: ...
    def __init__(self, name: str, type: object = Any) -> None:
        self.name = check_name(name, "the query's name")
        self.type = type

    def __repr__(self) -> str:
        return f"Query({self.name!r})"

    def on(self, handler: Callable[[], T]) -> Callable[[], T]:
        """Answer this query with `handler`, a plain function that changes nothing."""
        if inspect.iscoroutinefunction(handler):
            raise InvalidArgument(
                f"the handler of query {self.name!r} cannot wait: use plain `def`"
            )
        instance = require_instance("Query.on")
        instance.queries[self.name] = codec_for(self.type), in_this_context(handler)
        return handler


def encode_signal(signal: Signal[Any] | str, payload: Any) -> tuple[str, bytes]:
    if isinstance(signal, Signal):
        data = as_encoded(signal._codec.encode(payload, signal._what))
        data.checked = CHECK_TYPE
        return signal.name, data
    name = check_name(signal, "the signal's name")
    return name, encode_loose(payload, f"the payload of signal {name!r}")


def _is_nullable(annotation: object) -> bool:
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        return _is_nullable(parts[0])
    if origin in (typing.Union, types.UnionType, typing.Literal):
        return any(map(_is_nullable, parts))
    return annotation is None or annotation is type(None)
