"""Defines how a store fails, and decides which of Postgres's errors may pass.

A store raises one of three errors:

- `Unavailable`: the database cannot be reached. A write may or may not have committed.
- `Aborted`: the statement did not commit, and may succeed later. It is a kind of `Unavailable`.
- `Rejected`: the statement did not commit, and the same data would be refused again.
"""

from enum import StrEnum

from retoma._shared.errors import RetomaError, Unavailable


class Cause(StrEnum):
    """Says why a statement failed. These are the values of the metric's label."""

    OUTAGE = "outage"
    RESOURCES = "resources"
    CONTENTION = "contention"
    UNKNOWN = "unknown"
    DATA = "data"


class Aborted(Unavailable):
    """The database rolled a statement back, for a reason that may pass."""

    def __init__(self, message: str, cause: Cause = Cause.CONTENTION) -> None:
        super().__init__(message)
        self.cause = cause


class Rejected(RetomaError):
    """The database refused a statement for the data in it, and certainly did not commit it."""


# By SQLSTATE, or else by its class, which is the first two characters.
_CAUSES = {
    "08": Cause.OUTAGE,  # connection
    "25": Cause.OUTAGE,  # read-only after a failover
    "28": Cause.OUTAGE,  # login
    "3D": Cause.OUTAGE,  # missing database
    "57": Cause.OUTAGE,  # shutdown
    "58": Cause.OUTAGE,  # I/O
    "40003": Cause.OUTAGE,  # it is not known whether the statement completed
    "53": Cause.RESOURCES,  # disk, memory, connections
    "40": Cause.CONTENTION,  # deadlock, serialization
    "55P03": Cause.CONTENTION,  # lock_timeout
    "57014": Cause.CONTENTION,  # statement_timeout, or cancelled by an operator
    "22": Cause.DATA,  # a value that its column cannot hold
    "23": Cause.DATA,  # a constraint
    "54": Cause.DATA,  # too large for a row or an index
}


def cause_of(sqlstate: str) -> Cause:
    """Classify an error of Postgres's. One that is not listed is taken to pass."""
    return _CAUSES.get(sqlstate) or _CAUSES.get(sqlstate[:2], Cause.UNKNOWN)


def may_spare_others(error: Exception) -> bool:
    """Return whether a statement about many runs may have failed for the sake of one of them."""
    if isinstance(error, Aborted):
        return error.cause != Cause.RESOURCES
    return not isinstance(error, Unavailable)
