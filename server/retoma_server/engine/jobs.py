"""Defines the job, which carries an operation to its commit."""

from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import dataclass
from typing import Any

from retoma._shared.errors import RetomaError
from retoma.v1.worker_service_pb2 import Delivery
from retoma_server.core.decision import Operation
from retoma_server.core.run import Wanted

# Work that ended as `Unstorable` is tried again after this long.
UNSTORABLE_PAUSE = 3.0


@dataclass(slots=True)
class Job:
    """Holds an operation, the key of its run, and the callback that gets its result."""

    key: bytes
    operation: Operation[Any]
    # Called after the commit, with the operation's result or with an exception.
    done: Callable[[Any], None] | None = None
    # If set, a run of another namespace is not found.
    namespace: str = ""
    size: int = 0
    # Mail for this worker is put in this delivery, and does not wait for a poll.
    reply: tuple[str, Callable[[], Delivery]] | None = None
    # Nobody needs to hear of its commit before the run's next turn, so that may go ahead.
    may_speculate: bool = False
    wanted: Wanted | None = None
    # How often a commit with it was refused. After the first time it shares none with its run's
    # other jobs, so that only the one at fault fails.
    rejections: int = 0
    # The keys of the limits that have refused a commit with it.
    refused: frozenset[str] = frozenset()

    def finish(self, result: object) -> None:
        if self.done is not None:
            self.done(result)


class Unstorable(RetomaError):
    """A job failed in a way that trying it again at once would not mend. It changed nothing."""


def fail(jobs: Iterable[Job], error: RetomaError) -> None:
    for job in jobs:
        job.finish(copy(error))
