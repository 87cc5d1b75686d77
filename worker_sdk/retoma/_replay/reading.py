"""Decoding what a run's code is given."""

from typing import TYPE_CHECKING, Any

from retoma._errors import InvalidPayload
from retoma._failures import clip
from retoma._payloads import Codec
from retoma._wire import body_of
from retoma.v1.history_pb2 import KIND_REJECTED, Event, Failure

if TYPE_CHECKING:
    from retoma._replay.instance import Instance
    from retoma._signals import Signal


def read_message(instance: "Instance", signal: "Signal[Any]", event: Event) -> Any:
    """Decode a signal, a hook's answer or an event.

    Raises `InvalidPayload` if it is rejected, which is then recorded.
    """
    try:
        return signal._decode(body_of(event.payload))
    except InvalidPayload as error:
        failure = Failure(type="InvalidPayload", message=clip(str(error), 2000))
        instance.mark(kind=KIND_REJECTED, name=signal.name, failure=failure)
        raise


def read_result(instance: "Instance", event: Event, codec: Codec, what: str) -> Any:
    """Decode a step's result, or block the run."""
    try:
        return codec.decode(body_of(event.payload), what)
    except InvalidPayload as misfit:
        # The work is done and must not be lost to a changed annotation.
        instance.loop.refuse(
            f"step {event.step} is recorded, but this code cannot read it: {misfit}"
        )
