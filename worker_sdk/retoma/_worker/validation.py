"""Finds out for the server whether a run's code would take a payload."""

from collections.abc import Iterator
from contextvars import Context
from types import CodeType
from typing import Any

from retoma._authoring.signals import Signal
from retoma._authoring.workflows import Workflow
from retoma._payloads import wire
from retoma._payloads.matching import Matcher
from retoma._payloads.wire import body_of
from retoma._replay.instance import Instance
from retoma._replay.loop.event_loop import WorkflowFault
from retoma._replay.rejections import mismatch
from retoma._replay.specs import SignalSpec
from retoma._shared.errors import InvalidPayload, QueryFailed
from retoma.v1.history_pb2 import Payload


def check(
    scratch: Instance, signal: SignalSpec, payload: Payload, matches: Matcher | None = None
) -> bool:
    """Run the type's validators as a turn would. Raises `InvalidPayload` if they refuse.

    `scratch` is an instance that has not begun, and is closed here. It lends the validators a clock
    and the watchdog. Returns False if only a real turn can tell.
    """
    outcomes: list[InvalidPayload | bool] = []

    def read() -> None:
        try:
            value = signal._decode(body_of(payload))
            fits = matches is None or matches(wire.text_of(payload), value)
            outcomes.append(bool(fits) or mismatch(signal.name))
        except InvalidPayload as refusal:
            # A default that draws a random value cannot be made outside a turn.
            outcomes.append(not isinstance(refusal.__cause__, QueryFailed) and refusal)
        except Exception:
            outcomes.append(False)  # `receive` raises a predicate's error into the code

    try:
        scratch.loop.call_soon(read, context=Context())
        scratch.loop.drain()
    except WorkflowFault:
        return False  # the code is at fault and not the payload, so the run is blocked
    finally:
        scratch.close()
    if isinstance(outcome := outcomes[0], InvalidPayload):
        raise outcome
    return outcome


def current_signal(instance: Instance, name: str) -> SignalSpec | None:
    """Return the `Signal` with which the code would first read a signal that came now."""
    mailbox = instance.mailbox
    if receivers := mailbox.open_receivers(name):
        return receivers[0].signal
    return mailbox.handlers[name].signal if name in mailbox.handlers else None


def mentioned_signal(workflow: Workflow[..., Any], name: str) -> SignalSpec | None:
    """Return the one global `Signal` of this name that the workflow's own body mentions."""
    code, scope = getattr(workflow.fn, "__code__", None), getattr(workflow.fn, "__globals__", {})
    values = [scope.get(word) for word in _names_in(code)] if code else []
    found = {value for value in values if isinstance(value, Signal) and value.name == name}
    return found.pop() if len(found) == 1 else None


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
