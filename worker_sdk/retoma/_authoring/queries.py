"""Defines `Query`, which reads a run's state without changing it."""

import inspect
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar, overload

from retoma._payloads.codec import codec_for, encode_loose
from retoma._replay.context import in_this_context, require_instance
from retoma._shared.errors import InvalidArgument, InvalidPayload
from retoma._shared.names import check_name

P = ParamSpec("P")
T = TypeVar("T")


class Query(Generic[T]):
    """A query is a named, typed way to read a run's state. It records nothing."""

    @overload
    def __init__(self, name: str, type: type[T], *, argument: object = None) -> None: ...
    @overload
    def __init__(
        self: "Query[Any]", name: str, type: object = Any, *, argument: object = None
    ) -> None: ...
    def __init__(self, name: str, type: object = Any, *, argument: object = None) -> None:
        self.name = check_name(name, "the query's name")
        self.type = type
        # The type of its argument, or None if it takes none.
        self.argument = argument

    def __repr__(self) -> str:
        return f"Query({self.name!r})"

    def on(self, handler: Callable[P, T]) -> Callable[P, T]:
        """Answer this query with `handler`, a plain function that changes nothing."""
        if inspect.iscoroutinefunction(handler):
            raise InvalidArgument(
                f"the handler of query {self.name!r} cannot wait: use plain `def`"
            )
        instance, call = require_instance("Query.on"), in_this_context(handler)
        instance.queries[self.name] = codec_for(self.type), lambda sent: call(*self._read(sent))
        return handler

    def _encode(self, value: Any) -> bytes:
        if self.argument is None:
            return encode_loose(value, self._what)
        return codec_for(self.argument).encode(value, self._what)

    def _read(self, sent: bytes | None) -> list[Any]:
        """Return the handler's arguments."""
        if (sent is None) != (self.argument is None):
            takes = "takes no argument" if self.argument is None else "needs an argument"
            raise InvalidPayload(f"query {self.name!r} {takes}")
        return [] if sent is None else [codec_for(self.argument).decode(sent, self._what)]

    @property
    def _what(self) -> str:
        return f"the argument of query {self.name!r}"
