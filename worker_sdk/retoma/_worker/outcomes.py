"""What the server is told of an attempt that raised."""

from retoma._errors import FatalError, RetryableError
from retoma._failures import failure_of
from retoma._replay.loop import WorkflowFault
from retoma._worker.runs import fault_failure
from retoma.v1.worker_service_pb2 import Outcome, Task


class Unfit(Exception):
    """The attempt's input or result does not fit its type, so another attempt would fail too."""


def outcome_of(task: Task, error: BaseException) -> Outcome:
    """Describe the error, and say whether and when the task may be tried again."""
    if isinstance(error, WorkflowFault):
        return Outcome(blocked=fault_failure(error))
    unfit = isinstance(error, Unfit)
    outcome = Outcome(failure=failure_of(error.args[0] if unfit else error))
    outcome.fatal = unfit or isinstance(error, FatalError) or is_fatal(task, type(error))
    if isinstance(error, RetryableError) and error.retry_after is not None:
        outcome.retry_after = error.retry_after
    return outcome


def is_fatal(task: Task, kind: type[BaseException]) -> bool:
    return any(base.__name__ in task.options.retry.fatal for base in kind.__mro__)
