"""Lengthens the wait for a silent server, so that a large message on a slow link gets through."""

from time import monotonic

# A wait stays longer for this many seconds, times its factor.
_REMEMBERED = 300.0


class Allowance:
    """Says how many times the usual wait a server gets.

    gRPC shows nothing of a message until all of it has passed, so a slow link looks like a frozen
    server. The next try gets twice as long.
    """

    def __init__(self) -> None:
        self._factor = 1
        self._until = 0.0

    @property
    def factor(self) -> int:
        return self._factor if monotonic() < self._until else 1

    def ran_out(self, factor: int) -> None:
        """Note that a wait with this factor was not enough."""
        self._factor = max(self.factor, 2 * factor)
        self._until = monotonic() + _REMEMBERED * self._factor
