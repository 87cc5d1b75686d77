"""Lets workflow code wait for a step's result, or for any future with a durable timeout."""

import asyncio
from typing import Any

from retoma._payloads.codec import Codec
from retoma._payloads.failures import exception_for
from retoma._replay.instance import Instance
from retoma._replay.loop import failing
from retoma._replay.loop.cancels import is_anyio_message
from retoma._replay.reading import read_result
from retoma._shared.errors import RemoteError
from retoma.v1.history_pb2 import Event


async def run_step(
    instance: Instance,
    step: int,
    codec: Codec | None,
    what: str,
    error: type[RemoteError],
    shielded: bool = False,
) -> Any:
    try:
        event = await instance.expect(step)
    except asyncio.CancelledError as cancel:
        instance.withdraw(step, keep_waiting=shielded)
        # An undo must never precede its payment: the cancel waits until the attempt has ended.
        while step in instance.pending:
            try:
                await instance.expect(step)
            except asyncio.CancelledError as later:
                # An anyio scope would swallow its own cancel, and this other one with it.
                if instance.semantics >= 2 and cancel.args and is_anyio_message(cancel.args[0]):
                    cancel.args = later.args
        raise
    return value_of(instance, event, codec, what, error)


def value_of(
    instance: Instance, event: Event, codec: Codec | None, what: str, error: type[RemoteError]
) -> Any:
    if event.HasField("failure"):
        raised = exception_for(event.failure, error)
        failing.date(raised, instance.steps, event.step)
        instance.loop.responses.raised(event.step)
        raise raised
    return None if codec is None else read_result(instance, event, codec, what)


async def wait_for(instance: Instance, future: "asyncio.Future[Any]", timeout: float | None) -> Any:
    """Wait for a future and return its result, or None if the timeout passes first.

    A timeout of zero is a durable timer too, so whatever was accepted before it still wins.
    """
    instance.loop.responses.acted()
    if timeout is None or future.done():
        return await future

    def time_out() -> None:
        if not future.done():
            future.set_result(None)

    cancel_timer = instance.start_timer(timeout, time_out, "timeout")
    try:
        return await future
    finally:
        cancel_timer()
