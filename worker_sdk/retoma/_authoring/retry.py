"""Defines `Retry`, the policy for trying a failed attempt again."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from retoma._shared.durations import Duration, seconds
from retoma._shared.enums import OnError, check_choice
from retoma._shared.errors import InvalidArgument
from retoma.v1.history_pb2 import RetryPolicy


@dataclass(frozen=True)
class Retry:
    """Says how often, and how soon, a failed attempt is tried again.

    `attempts=None` is unlimited, and `attempts=1` is at most once.

    The pause grows from `first_delay` by `backoff` up to `max_delay`, and `jitter` takes up to a
    fifth off. Exceptions in `fatal`, and their subclasses, are not retried. With `then="block"`, a
    step whose attempts are used up blocks its run until `run.retry()`, and raises nothing.
    """

    attempts: int | None = 5
    first_delay: Duration = 1
    backoff: float = 2
    max_delay: Duration = 60
    jitter: bool = True
    fatal: Iterable[type[BaseException] | str] = ()
    then: OnError = "fail"

    def __post_init__(self) -> None:
        attempts, backoff = self.attempts, self.backoff
        if attempts is not None and (type(attempts) is not int or not 1 <= attempts < 2**63):
            raise InvalidArgument(f"attempts is {attempts!r}: give 1 or more, or None for no limit")
        if not isinstance(backoff, int | float) or not 1 <= backoff < math.inf:
            raise InvalidArgument(f"backoff is {backoff!r}: give a factor of 1 or more")
        fatal = (self.fatal,) if isinstance(self.fatal, type | str) else tuple(self.fatal)
        if not all(isinstance(kind, type | str) for kind in fatal):
            raise InvalidArgument("fatal must list exception classes, or their names")
        object.__setattr__(self, "fatal", fatal)
        check_choice(self.then, OnError, "then")
        policy_of(self)


def policy_of(retry: Retry) -> RetryPolicy:
    return RetryPolicy(
        attempts=retry.attempts or 0,
        first_delay=seconds(retry.first_delay, "first_delay"),
        backoff=retry.backoff,
        max_delay=seconds(retry.max_delay, "max_delay"),
        jitter=retry.jitter,
        then_block=retry.then == "block",
        fatal=[kind if isinstance(kind, str) else kind.__name__ for kind in retry.fatal],
    )
