"""Decides whether a failed attempt is retried, and when."""

from retoma.v1.history_pb2 import Options, RetryPolicy

DEFAULT_POLICY = RetryPolicy(attempts=5, first_delay=1, backoff=2, max_delay=60, jitter=True)
LONGEST_PAUSE = 100 * 365 * 86400.0


def policy_of(options: Options) -> RetryPolicy:
    return options.retry if options.HasField("retry") else DEFAULT_POLICY


def may_retry(policy: RetryPolicy, attempts_made: int) -> bool:
    return not policy.attempts or attempts_made < policy.attempts


def pause_after(policy: RetryPolicy, attempts_made: int, chance: float) -> float:
    """Return the pause before the next attempt.

    `chance` is uniform in [0, 1). Jitter takes up to a fifth off, so the cap still holds.
    """
    try:
        pause = policy.first_delay * max(1.0, policy.backoff) ** (attempts_made - 1)
    except OverflowError:
        pause = policy.max_delay if policy.first_delay else 0.0
    pause = bounded(min(pause, policy.max_delay))
    return pause * (1 - chance / 5) if policy.jitter else pause


def bounded(seconds: float) -> float:
    """Make a duration from the wire safe to add to a time. NaN counts as zero."""
    return min(seconds, LONGEST_PAUSE) if seconds > 0 else 0.0
