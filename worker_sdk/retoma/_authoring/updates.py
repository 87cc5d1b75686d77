"""Defines `Update`, a typed request that changes a run and gets its reply."""

import inspect
from collections.abc import Awaitable, Callable
from functools import cached_property
from typing import Any, Generic, TypeVar, cast, overload

from retoma._payloads.codec import Codec, codec_for, encode_loose
from retoma._replay.context import require_instance
from retoma._shared.enums import Busy, check_choice
from retoma._shared.errors import InvalidArgument
from retoma._shared.names import check_name
from retoma.v1 import history_pb2 as history

T = TypeVar("T")
R = TypeVar("R")


class Update(Generic[T, R]):
    """An update is a named, typed request to a run, whose handler's result is the reply."""

    @overload
    def __init__(self, name: str, type: type[T], result_type: type[R]) -> None: ...
    @overload
    def __init__(
        self: "Update[T, Any]", name: str, type: type[T], result_type: object = Any
    ) -> None: ...
    @overload
    def __init__(
        self: "Update[Any, Any]", name: str, type: object = Any, result_type: object = Any
    ) -> None: ...
    def __init__(self, name: str, type: object = Any, result_type: object = Any) -> None:
        self.name = check_name(name, "the update's name")
        self.type = type
        self.result_type = result_type
        self._what = f"the payload of update {name!r}"

    def __repr__(self) -> str:
        return f"Update({self.name!r})"

    def on(
        self,
        handler: Callable[[T], R | Awaitable[R]],
        *,
        busy: Busy = "queue",
        validate: Callable[[T], object] | None = None,
    ) -> Callable[[T], R | Awaitable[R]]:
        """Call `handler`, sync or async, with each of these updates, in their order.

        `busy` says what one does while an earlier one is being handled. `validate` is called just
        before the handler. It may only read, and refuses the update by raising or returning False.
        """
        rule = history.Busy.Value(f"BUSY_{check_choice(busy, Busy, 'busy').upper()}")
        if inspect.iscoroutinefunction(validate):
            raise InvalidArgument(
                f"the validator of update {self.name!r} cannot wait: use plain `def`"
            )
        require_instance("Update.on").with_updates().set_handler(self, handler, rule, validate)
        return handler

    @cached_property
    def _codec(self) -> Codec:
        return codec_for(self.type)

    @cached_property
    def _result_codec(self) -> Codec:
        return codec_for(self.result_type)

    def _decode(self, data: bytes) -> T:
        return cast(T, self._codec.decode(data, self._what))

    def _encode_result(self, value: Any) -> bytes:
        return self._result_codec.encode(value, f"the result of update {self.name!r}")


async def finish_handlers() -> None:
    """Wait until no handler of an update or a signal is running.

    Call it before the workflow returns or continues as new. After it, updates and the signals of
    `async def` handlers wait, until `on` is called again or the next history takes them.
    """
    instance = require_instance("finish_handlers()")
    await instance.with_updates().finish(instance.mailbox.tasks)
    instance.mailbox.drop_async_handlers()


def encode_update(update: Update[Any, Any] | str, payload: Any) -> tuple[str, bytes]:
    if isinstance(update, Update):
        return update.name, update._codec.encode(payload, update._what)
    name = check_name(update, "the update's name")
    return name, encode_loose(payload, f"the payload of update {name!r}")
