"""Defines `RetryableError`, apart from the other errors because it has to parse a duration."""

from typing import Any

from retoma._shared.durations import Duration, seconds
from retoma._shared.errors import RetomaError


class RetryableError(RetomaError):
    """Raise from an activity to say when the next attempt should start."""

    # For a subclass whose `__init__` does not call this one.
    retry_after: float | None = None

    def __init__(
        self, message: str, *, retry_after: Duration | None = None, details: Any = None
    ) -> None:
        super().__init__(message)
        self.message = message
        self.details = details
        self.retry_after = None if retry_after is None else seconds(retry_after, "retry_after")
