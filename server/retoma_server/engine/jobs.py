"""A command on its way to a commit."""

from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import dataclass
from typing import Any

from retoma._errors import RetomaError
from retoma.v1.worker_service_pb2 import Delivery
from retoma_server.core.decision import Command
from retoma_server.core.run import Wanted


@dataclass(slots=True)
class Job:
    key: bytes
    command: Command[Any]
    # Called after the commit, with the command's result or with an exception.
    done: Callable[[Any], None] | None = None
    # If set, a run of another namespace is not found.
    namespace: str = ""
    size: int = 0
    # Mail for this worker is put in this delivery, and does not wait for a poll.
    reply: tuple[str, Callable[[], Delivery]] | None = None
    # Nobody needs to hear of its commit before the run's next turn, so that may go ahead.
    patient: bool = False
    wanted: Wanted | None = None
    rejections: int = 0

    def finish(self, result: object) -> None:
        if self.done is not None:
            self.done(result)


def fail(jobs: Iterable[Job], error: RetomaError) -> None:
    for job in jobs:
        job.finish(copy(error))
