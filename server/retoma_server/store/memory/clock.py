"""Provides the clock of the store in memory."""

from time import monotonic, time

from retoma._shared.clock import Clock


class SkippableClock(Clock):
    """Runs at the real pace from `start`, by default the present, and can jump forward.

    An engine or a worker in the same process may use it as its own, and so sees a jump at once.
    """

    def __init__(self, start: float | None = None) -> None:
        self._offset: float = (time() if start is None else start) - monotonic()

    def observe(self, remote: float, asked_at: float) -> None:
        """Ignore the remote time, since this clock follows no other."""

    def skip(self, seconds: float) -> None:
        self._offset += seconds
