"""Defines `emit`, which appends values to a run's durable streams."""

import asyncio
from concurrent.futures import Future
from typing import Any

from retoma._payloads.codec import encode_loose
from retoma._payloads.wire import payload_of
from retoma._replay.attempt import current_activity
from retoma._replay.context import running_instance
from retoma._shared.errors import RetomaError
from retoma._shared.names import check_name
from retoma.v1.history_pb2 import Chunk


async def emit(value: Any, stream: str = "default") -> None:
    """Append to the run's stream, from a workflow, an activity or a step.

    It waits only while too much is on its way to the server. All that an attempt emits is durable
    before its result is, and is withdrawn by a reset if the attempt fails.
    """
    if (room := _append(value, stream)) is not None:
        await asyncio.wrap_future(room)


def emit_sync(value: Any, stream: str = "default") -> None:
    """Append to the run's stream from a plain `def` activity or a callback.

    It waits as `emit` does, except on an event loop, where it never blocks.
    """
    if (room := _append(value, stream)) is not None and asyncio._get_running_loop() is None:
        room.result()


def _append(value: Any, stream: str) -> Future[None] | None:
    check_name(stream, "the stream's name")
    chunk = Chunk(stream=stream, value=payload_of(encode_loose(value, "the emitted value")))
    if (instance := running_instance()) is not None:
        instance.commands.emit(chunk)
        return None
    if (info := current_activity.get()) is None:
        raise RetomaError(
            "emit() works only inside a workflow, an activity or a step. In a thread that an "
            "activity starts, run it with `contextvars.copy_context().run`"
        )
    # An activity that is called outside a workflow has no run to emit to.
    return None if info._chunks is None else info._chunks().put(chunk)
