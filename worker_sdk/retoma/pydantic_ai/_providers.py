"""Keeps workflow code away from providers' HTTP clients.

An agent enters a model that it switches to in mid-run, such as a fallback, and offers no way to
stop that. Entering takes a lock that all runs share, and leaving closes the client under their
steps. Neither can be replayed, so in workflow code both do nothing.
"""

import asyncio
from typing import Any

from pydantic_ai.models import Model

from retoma._replay.loop import WorkflowLoop


def in_workflow() -> bool:
    """Also while an evicted run unwinds."""
    return type(asyncio._get_running_loop()) is WorkflowLoop


def guard_provider_of(model: Model) -> None:
    provider: Any = model.provider
    if provider is None or "__aenter__" in vars(provider):
        return
    really_enter, really_leave = provider.__aenter__, provider.__aexit__

    async def enter() -> Any:
        return provider if in_workflow() else await really_enter()

    async def leave(*error: Any) -> Any:
        return None if in_workflow() else await really_leave(*error)

    # A model calls these by name, so the instance's own come before those of its class.
    provider.__aenter__, provider.__aexit__ = enter, leave
