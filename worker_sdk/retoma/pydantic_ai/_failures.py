"""Which of an agent's errors are retried, and how a model's error gets back to the agent."""

from collections.abc import Iterator
from typing import Any

from pydantic_ai.durable_exec import is_non_retryable, model_error_retry_after
from pydantic_ai.exceptions import (
    ModelAPIError,
    ModelHTTPError,
    ModelQuotaExceededError,
    ModelRequestRejectedError,
)
from pydantic_core import to_jsonable_python

from retoma import ActivityError, FatalError, RetryableError

_DETAILS = "model_error"
# A provider that asks for a longer pause is asked again after this one.
_LONGEST_PAUSE = 300.0
_PASSING_STATUSES = (408, 409, 425, 429)


def for_step(error: Exception) -> Exception:
    """What the step raises in place of `error`."""
    message = f"{type(error).__name__}: {error}"
    if not isinstance(error, ModelAPIError):
        return FatalError(message) if is_non_retryable(error) else error
    status = error.status_code if isinstance(error, ModelHTTPError) else None
    described = {
        "kind": type(error).__name__,
        "model": error.model_name,
        "message": error.message,
        "status": status,
        "body": to_jsonable_python(error.body, fallback=str, inf_nan_mode="strings"),
    }
    details = {_DETAILS: described}
    if (
        is_non_retryable(error)
        or isinstance(error, ModelRequestRejectedError | ModelQuotaExceededError)
        or (status is not None and 400 <= status < 500 and status not in _PASSING_STATUSES)
    ):
        return FatalError(message, details=details)
    pause = model_error_retry_after(error, maximum=_LONGEST_PAUSE)
    return RetryableError(message, retry_after=pause, details=details)


def model_error_in(failure: ActivityError) -> ModelAPIError | None:
    """The model's own error, which fallbacks and `except ModelHTTPError` expect."""
    if not isinstance(failure.details, dict) or _DETAILS not in failure.details:
        return None
    described: dict[str, Any] = failure.details[_DETAILS]
    name, model, body = described["kind"], described["model"], described["body"]
    if (status := described["status"]) is not None:
        http = next((k for k in _kinds(ModelHTTPError) if k.__name__ == name), ModelHTTPError)
        return http(status, model, body)
    kind = next((k for k in _kinds(ModelAPIError) if k.__name__ == name), ModelAPIError)
    return kind(model, described["message"], body=body)


def _kinds(base: type[ModelAPIError], root: Any = None) -> Iterator[Any]:
    """The subclasses that are made with the same arguments as `base`."""
    root = root or base
    for kind in base.__subclasses__():
        if kind.__init__ is root.__init__:
            yield kind
        yield from _kinds(kind, root)
