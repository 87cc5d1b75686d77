"""Turns off, for one request, the retries of the SDKs that ignore the `max_retries` setting.

Their clients are shared with agents outside workflows, which keep their retries.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

from pydantic_ai.models import Model
from pydantic_ai.models.wrapper import WrapperModel

_off: ContextVar[bool] = ContextVar("retoma_sdk_retries_off", default=False)


@contextmanager
def without_retries(model: Model) -> Iterator[None]:
    """Make the SDK of Bedrock or of Google's Interactions send each request once."""
    inner: Any = model
    while isinstance(inner, WrapperModel):
        inner = inner.wrapped
    # Named and not imported, since each needs its provider's package.
    kinds = {kind.__name__ for kind in type(inner).__mro__}
    if "BedrockConverseModel" in kinds:
        events = inner.client.meta.events
        events.register_first("needs-retry.bedrock-runtime", _veto, unique_id=__name__)
    elif "GoogleInteractionsModel" in kinds:
        config = inner.client.aio.interactions.sdk_configuration.retry_config
        if type(config).__module__ != __name__:
            config.__class__ = _switchable(config.__class__)
    before = _off.get()
    _off.set(True)
    try:
        yield
    finally:
        _off.set(before)


def _veto(**_: Any) -> bool | None:
    """Answer botocore's question whether to retry. None leaves it to the next handler."""
    return False if _off.get() else None


@cache
def _switchable(kind: type) -> type:
    max_retries = property(
        lambda self: 0 if _off.get() else vars(self)["max_retries"],
        lambda self, value: vars(self).update(max_retries=value),
    )
    return type(kind.__name__, (kind,), {"max_retries": max_retries, "__module__": __name__})
