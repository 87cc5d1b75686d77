"""Defines `Query`, which reads a run's state without changing it."""

import inspect
from collections.abc import Callable
from typing import Any, Generic, TypeVar, overload

from retoma._payloads.codec import codec_for
from retoma._replay.context import in_this_context, require_instance
from retoma._shared.errors import InvalidArgument
from retoma._shared.names import check_name

T = TypeVar("T")


class Query(Generic[T]):
    """A query is a named, typed way to read a run's state. It records nothing."""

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
