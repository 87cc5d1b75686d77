"""Defines `@resource`, for a pool or a client that a worker's activities share."""

import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import Any, Generic, TypeVar, cast

from retoma._replay.context import running_instance
from retoma._shared.errors import InvalidArgument, RetomaError

T = TypeVar("T")

# By worker, since one process may hold several.
open_resources: ContextVar["dict[Resource[Any], Any] | None"] = ContextVar(
    "retoma_resources", default=None
)


class Resource(Generic[T]):
    """A resource is a value that each worker opens once and shares among its activities."""

    def __init__(self, fn: Callable[[], AsyncIterator[T]]) -> None:
        self.name = fn.__name__
        self._open = asynccontextmanager(fn)

    def get(self) -> T:
        """Return what the generator yielded in this worker. Workflow code may not call this."""
        if running_instance() is not None:
            raise RetomaError(f"resource {self.name} is for activities: workflows do no I/O")
        values = open_resources.get() or {}
        if self not in values:
            raise RetomaError(
                f"resource {self.name} is not open: pass it, or its module, to the Worker"
            )
        return cast(T, values[self])


def resource(fn: Callable[[], AsyncIterator[T]]) -> Resource[T]:
    """Mark an async generator that yields once. Each worker enters it before taking work."""
    if not inspect.isasyncgenfunction(fn):
        raise InvalidArgument("@resource needs an `async def` that yields once")
    return Resource(fn)
