"""Defines `wait_for_event`, by which a workflow waits for a published event."""

import asyncio
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeVar, cast

from retoma._authoring.signals import Signal
from retoma._payloads.matching import as_json
from retoma._replay.context import require_instance
from retoma._replay.reading import read_message
from retoma._shared.durations import Duration, optional_seconds
from retoma._shared.errors import InvalidArgument, InvalidPayload
from retoma.v1.history_pb2 import KIND_WAIT_EVENT, Options

T = TypeVar("T")

# The paths are part of an index's key.
_PATH_BYTES = 1000


async def wait_for_event(
    signal: Signal[T], match: Mapping[str, Any] | None = None, timeout: Duration | None = None
) -> T | None:
    """Wait for the first matching event published since the run started, and return its payload.

    Returns None if `timeout` passes first.

    `match` maps dotted field paths to values. Waiting again with the same match gives the next.
    """
    instance = require_instance("wait_for_event()")
    options = Options(match=event_match(signal, match))
    limit = optional_seconds(timeout, "timeout")
    until = None if limit is None else instance.turn_at + limit
    while True:
        step = instance.commands.issue(KIND_WAIT_EVENT, signal.name, None, options, seconds=limit)
        try:
            event = await instance.expect(step)
        except asyncio.CancelledError:
            instance.withdraw(step)
            raise
        if not event.HasField("payload"):
            return None
        with suppress(InvalidPayload):
            return cast(T, read_message(instance, signal, event))
        limit = None if until is None else max(0.0, until - instance.turn_at)


def event_match(signal: Signal[Any], given: Mapping[str, Any] | None) -> dict[str, str]:
    """Check a `match` for published events, and return it with each value as JSON text."""
    match = as_json({} if given is None else given, signal._codec)
    for path, value in match.items():
        if isinstance(value, dict | list):
            raise InvalidArgument(
                f"match[{path!r}] is not text, a number, a bool or None: "
                f"name the fields inside it, as in '{path}.id'"
            )
    if (size := len(json.dumps(list(match)))) > _PATH_BYTES:
        raise InvalidArgument(
            f"match has {size:,} bytes of paths, and the limit is {_PATH_BYTES:,}"
        )
    return {path: json.dumps(value) for path, value in match.items()}
