"""Follows another machine's time with this machine's monotonic clock."""

from time import monotonic


class Clock:
    """Estimates a remote clock. It is never ahead, and lags by the quickest reply's travel time.

    This host's wall clock plays no part.
    """

    def __init__(self) -> None:
        self._offset: float | None = None

    def now(self) -> float:
        return monotonic() + (self._offset or 0.0)

    def observe(self, remote: float, asked_at: float) -> None:
        """Take in a remote time that was read between `asked_at`, on `monotonic()`, and now."""
        at_least, at_most = remote - monotonic(), remote - asked_at
        # An offset above `at_most` means that the remote clock has stepped back.
        if self._offset is None or not at_least <= self._offset <= at_most:
            self._offset = at_least
