"""Keeps workflow code away from providers' HTTP clients, and keeps those open for steps.

An agent enters a model that it switches to in mid-run, such as a fallback, and offers no way to
stop that. Entering takes a lock that all runs share, and leaving closes the client under their
steps. Neither can be replayed, so in workflow code both do nothing.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pydantic_ai.models import Model
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel

from retoma._authoring.integration import WorkflowLoop

# Begins the id of a fallback's model instance that the application did not list in `models`.
FALLBACK_PREFIX = "unlisted:"


def in_workflow() -> bool:
    """Return whether workflow code is running, which includes an evicted run that unwinds."""
    return type(asyncio._get_running_loop()) is WorkflowLoop


def opened_by_0_1_0() -> bool:
    """Return whether this workflow's agents must replay as under 0.1.0. Needs `in_workflow()`."""
    loop: Any = asyncio.get_running_loop()
    return bool(loop.host.semantics < 2)


@contextmanager
def client_held_open(model: Model) -> Iterator[None]:
    """Reopen the model's client if a run outside workflows has closed it, and let none close it.

    Entering the provider would do both, but leaving it would drop its connections after each step.
    """
    if (provider := model.provider) is None:
        yield
        return
    model._refresh_http_client()
    provider._entered_count += 1
    try:
        yield
    finally:
        provider._entered_count -= 1


def guard_provider_of(model: Model) -> None:
    """Make workflow code neither open, replace nor close the client of the model's provider."""
    while isinstance(model, WrapperModel):
        model = model.wrapped
    if isinstance(model, FallbackModel):
        for each in model.models:
            guard_provider_of(each)
    provider: Any = model.provider
    if provider is None or "__aenter__" in vars(provider):
        return
    really_enter, really_leave = provider.__aenter__, provider.__aexit__
    really_refresh = provider._refresh_http_client

    async def enter() -> Any:
        return provider if in_workflow() else await really_enter()

    async def leave(*error: Any) -> Any:
        return None if in_workflow() else await really_leave(*error)

    def refresh() -> None:
        if not in_workflow():
            really_refresh()

    # A model calls these by name, so the instance's own come before those of its class.
    provider.__aenter__, provider.__aexit__ = enter, leave
    provider._refresh_http_client = refresh
