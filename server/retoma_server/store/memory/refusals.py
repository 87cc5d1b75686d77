"""Refuses in memory the text that Postgres would refuse, so that tests meet the same failures."""

import inspect
import re
from collections.abc import Awaitable, Callable, Mapping
from functools import wraps
from typing import Any

from retoma_server.store.errors import Rejected

_UNSTORABLE = re.compile(r"[\x00\ud800-\udfff]")
_ATOMS = (bytes, int, float, type(None))
_CONTAINERS = (tuple, list, set, frozenset, Mapping)


def require_storable(value: object) -> None:
    """Raise `Rejected` if any text in `value` has a NUL or a lone surrogate."""
    if isinstance(value, str):
        if _UNSTORABLE.search(value):
            raise Rejected("a text column cannot hold a NUL or a lone surrogate")
    elif not isinstance(value, _ATOMS) and isinstance(value, _CONTAINERS):
        for part in value.items() if isinstance(value, Mapping) else value:
            require_storable(part)


def check_arguments(*parts: type) -> None:
    """Make each call of these parts of the store check its arguments first."""
    for part in parts:
        for name, method in inspect.getmembers(part, inspect.iscoroutinefunction):
            setattr(part, name, _checking(method))


def _checking(method: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    @wraps(method)
    async def checked(*args: Any, **kwargs: Any) -> Any:
        require_storable(args)
        return await method(*args, **kwargs)

    return checked
