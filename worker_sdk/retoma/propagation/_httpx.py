"""Defines event hooks for httpx and its fork httpx2, neither of which is imported."""

from collections.abc import Callable, Generator
from typing import Any

from retoma._shared.errors import DeadlineExceeded
from retoma._shared.time_left import time_left
from retoma.propagation._wire import BUDGET_KEY, SMALLEST_BUDGET, in_milliseconds

_PHASES = ("connect", "read", "write", "pool")


class _Done:
    """Lets one hook serve both kinds of client: async ones await it, and sync ones drop it."""

    def __await__(self) -> Generator[None, None, None]:
        yield from ()


def _bound_request(request: Any) -> _Done:
    left = time_left()
    if left is None:
        return _Done()
    if left < SMALLEST_BUDGET:
        raise DeadlineExceeded(f"no time is left to call {request.url.host}, so nothing was sent")
    own = request.extensions.get("timeout") or {}
    capped = {phase: left if own.get(phase) is None else min(left, own[phase]) for phase in _PHASES}
    request.extensions = {**request.extensions, "timeout": capped}
    request.headers[BUDGET_KEY.title()] = in_milliseconds(left)
    return _Done()


def httpx_hooks() -> dict[str, list[Callable[..., Any]]]:
    """Return the `event_hooks=` for an `AsyncClient` or a sync `Client`, in httpx or httpx2.

    Each request sends the time left in `Retoma-Budget-Ms`, and has its timeouts capped to it. With
    no time left it raises `DeadlineExceeded` and sends nothing. httpx times each read afresh, so a
    thread that reads a slow stream should also watch `activity_info().cancelled`.
    """
    return {"request": [_bound_request]}
