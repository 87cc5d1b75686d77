"""A run's signals, from their arrival to whoever reads them."""

import asyncio
import inspect
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from retoma._errors import InvalidPayload
from retoma._matching import Matcher
from retoma._replay.reading import read_message
from retoma.v1.history_pb2 import Event, Kind

if TYPE_CHECKING:
    from retoma._replay.instance import Instance
    from retoma._signals import Signal

_REJECTED = object()


@dataclass(slots=True, eq=False)
class Receiver:
    signal: "Signal[Any]"
    matches: Matcher | None
    # Resolves to the event and its value.
    future: "asyncio.Future[Any]"
    prompt: str
    until: float


class Mailbox:
    def __init__(self, instance: "Instance") -> None:
        self._instance = instance
        self._buffers: dict[str, deque[Event]] = {}
        self.receivers: list[Receiver] = []
        self.handlers: dict[str, tuple[Signal[Any], Callable[[Any], object]]] = {}

    def unread(self) -> list[Event]:
        return sorted(
            (e for buffer in self._buffers.values() for e in buffer), key=lambda e: e.number
        )

    def before_ending(self, kind: "Kind.ValueType") -> None:
        """Note that the run's code is about to return, fail or continue as new."""

    def deliver(self, event: Event, *, first: bool = False) -> None:
        """A waiting `receive` goes first, then the handler. Otherwise the signal is kept."""
        for receiver in self.receivers:
            if receiver.signal.name == event.name and self._offer(receiver, event):
                return
        if event.name in self.handlers:
            self._handle(event)
        else:
            kept = Event()
            kept.CopyFrom(event)  # or it would keep the whole message that it came in
            buffer = self._buffers.setdefault(event.name, deque())
            buffer.insert(0 if first else len(buffer), kept)

    def add(self, receiver: Receiver) -> None:
        buffer = self._buffers.get(receiver.signal.name, deque())
        index = 0
        while index < len(buffer) and not receiver.future.done():
            if self._offer(receiver, buffer[index]):
                del buffer[index]
            else:
                index += 1
        self.receivers.append(receiver)

    def remove(self, receiver: Receiver) -> None:
        self.receivers.remove(receiver)

    def give_up(self, receiver: Receiver) -> None:
        """The wait was cancelled, or failed. A signal that it was just given goes back."""
        self.remove(receiver)
        future = receiver.future
        if future.done() and not future.cancelled() and not future.exception() and future.result():
            self.deliver(future.result()[0], first=True)

    def set_handler(self, signal: "Signal[Any]", handler: Callable[[Any], object]) -> None:
        self.handlers[signal.name] = signal, handler
        for event in self._buffers.pop(signal.name, ()):
            self._handle(event)

    def _offer(self, receiver: Receiver, event: Event) -> bool:
        """True if the signal is used up: received, or rejected."""
        if receiver.future.done():
            return False
        if (value := self._decode(receiver.signal, event)) is _REJECTED:
            return True
        try:
            if receiver.matches is not None and not receiver.matches(event.payload.json, value):
                return False
        except Exception as error:
            receiver.future.set_exception(error)
            return False
        receiver.future.set_result((event, value))
        return True

    def _handle(self, event: Event) -> None:
        signal, handler = self.handlers[event.name]
        if (value := self._decode(signal, event)) is _REJECTED:
            return
        if inspect.isawaitable(work := handler(value)):
            asyncio.ensure_future(work).add_done_callback(_raise_its_error)

    def _decode(self, signal: "Signal[Any]", event: Event) -> Any:
        try:
            return read_message(self._instance, signal, event)
        except InvalidPayload:
            return _REJECTED


def _raise_its_error(handled: "asyncio.Future[Any]") -> None:
    """Out of the loop, so that it fails the run as a sync handler's would."""
    if not handled.cancelled():
        handled.result()
