"""Logs and counts the statements that fail, whoever tries them again."""

from collections import Counter
from time import monotonic

from retoma_server.engine.metrics import Metrics
from retoma_server.engine.tasks import log
from retoma_server.store.errors import Cause

_LOG_EVERY = 10.0
_REMEDIES = {
    Cause.RESOURCES: "Postgres is out of disk, memory or connections: give it more",
    Cause.CONTENTION: "a lock or a statement timed out, or there was a deadlock: it is tried again",
    Cause.UNKNOWN: "it is tried again: Postgres's log has the details",
    Cause.DATA: "Postgres will not take this data: its log has the details",
}


class DatabaseErrors:
    """Counts every failure, and logs each kind at most once in ten seconds."""

    def __init__(self, metrics: Metrics) -> None:
        self._counter = metrics.database_errors
        self._logged_at: dict[str, float] = {}
        self._unlogged: Counter[str] = Counter()
        for cause in Cause:
            self._counter.labels(cause)  # a rate needs the zero before the first failure

    def record(self, cause: Cause, statement: str, error: str) -> None:
        self._counter.labels(cause).inc()
        if cause == Cause.OUTAGE:
            return  # the engine logs its beginning and its end
        self._unlogged[error] += 1
        if monotonic() - self._logged_at.get(error, -_LOG_EVERY) >= _LOG_EVERY:
            self._logged_at[error] = monotonic()
            write = log.warning if cause == Cause.CONTENTION else log.error
            write(
                "a statement failed",
                statement=statement,
                error=error,
                times=self._unlogged.pop(error),
                meaning=_REMEDIES[cause],
            )
