"""Defines `Concurrency` and `Rate`, the limits on activities that hold across all workers."""

import copy
import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from hashlib import blake2b
from typing import Any

from retoma._payloads.codec import encode_loose
from retoma._shared.durations import Duration, seconds
from retoma._shared.errors import InvalidArgument
from retoma._shared.names import check_name
from retoma.v1.history_pb2 import Limit, Options

_LONGEST_KEY = 100


class _Limit:
    """Holds what both kinds of limit share, and works out the key and cost of each call."""

    def __init__(
        self,
        name: str,
        limit: float,
        per: float,
        key: Callable[..., object] | None,
        cost: Callable[..., float] | float,
    ) -> None:
        self.name = check_name(name, "the limit's name")
        if not _is_number(limit) or limit <= 0:
            raise InvalidArgument(f"limit {name!r} is {limit!r}: give a number above zero")
        if key is not None and not callable(key):
            raise InvalidArgument(
                f"the key of limit {name!r} must be a function of the activity's arguments"
            )
        self.limit = limit
        self._per = per
        self._key = key
        self._cost = cost

    def _for_call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Limit:
        cost = self._cost(*args, **kwargs) if callable(self._cost) else self._cost
        if not _is_number(cost) or not 0 <= cost <= self.limit:
            raise InvalidArgument(
                f"this call costs {cost!r} under limit {self.name!r}, so it could never start: "
                f"a cost is from 0 to {self.limit}"
            )
        key = b""
        if self._key is not None:
            key = encode_loose(self._key(*args, **kwargs), f"the key of limit {self.name!r}")
        text = (
            key.decode() if len(key) <= _LONGEST_KEY else blake2b(key, digest_size=16).hexdigest()
        )
        return Limit(name=self.name, key=text, limit=self.limit, per=self._per, cost=cost)


class Concurrency(_Limit):
    """Allows at most `limit` attempts at once, for each value that `key` gives their arguments."""

    def __init__(self, name: str, limit: int, key: Callable[..., object] | None = None) -> None:
        if type(limit) is not int:
            raise InvalidArgument(f"limit {name!r} is {limit!r}: give a whole number of attempts")
        super().__init__(name, limit, 0.0, key, 1)


class Rate(_Limit):
    """Limits the total cost of the attempts that start within any span of `per`, for each key."""

    def __init__(
        self,
        name: str,
        limit: float,
        per: Duration = 1,
        key: Callable[..., object] | None = None,
        cost: Callable[..., float] | float = 1,
    ) -> None:
        if not (window := seconds(per, "per")):
            raise InvalidArgument(f"limit {name!r} is per zero seconds: give a span, such as '1m'")
        super().__init__(name, limit, window, key, cost)


Limits = tuple[Concurrency | Rate, ...]


def checked_limits(limits: Iterable[Concurrency | Rate]) -> Limits:
    listed = (limits,) if isinstance(limits, Concurrency | Rate) else tuple(limits)
    if not all(isinstance(limit, Concurrency | Rate) for limit in listed):
        raise InvalidArgument("limits must list Concurrency and Rate objects")
    if len({(type(limit), limit.name) for limit in listed}) < len(listed):
        raise InvalidArgument("two limits of one kind have the same name: give each its own")
    return listed


def about(limits: Iterable[Concurrency | Rate], subject: object) -> Limits:
    """Return a step's limits with `subject` given to each `key` and `cost` that takes a value."""

    def bound(fn: Any) -> Any:
        return partial(fn, subject) if callable(fn) and _takes_a_value(fn) else fn

    copies = tuple(map(copy.copy, checked_limits(limits)))
    for limit in copies:
        limit._key, limit._cost = bound(limit._key), bound(limit._cost)
    return copies


def _takes_a_value(fn: Callable[..., Any]) -> bool:
    try:
        parameters = inspect.signature(fn).parameters.values()
    except ValueError:  # a built-in, such as `str`
        return False
    return any(it.default is it.empty and it.kind < it.KEYWORD_ONLY for it in parameters)


def with_limits(
    options: Options | None, limits: Limits, args: Sequence[Any], kwargs: dict[str, Any]
) -> Options:
    limited = Options(limits=[limit._for_call(args, kwargs) for limit in limits])
    if options is not None:
        limited.MergeFrom(options)
    return limited


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
