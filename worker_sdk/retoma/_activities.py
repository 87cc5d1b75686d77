"""`@activity`, and `step` for a closure."""

import asyncio
import functools
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, Generic, ParamSpec, TypedDict, TypeVar, Unpack, cast, overload
from uuid import uuid4

from retoma._context import ActivityInfo, current_activity, running_instance
from retoma._durations import Duration, seconds
from retoma._errors import ActivityError, InvalidArgument
from retoma._limits import Concurrency, Limits, Rate, checked_limits, with_limits
from retoma._names import check_name
from retoma._payloads import Codec, codec_for
from retoma._replay.steps import run_step
from retoma._retry import Retry, policy_of
from retoma._signature import Signature
from retoma.v1.history_pb2 import KIND_ACTIVITY, KIND_INLINE, Options

P = ParamSpec("P")
R = TypeVar("R")


class AttemptSettings(TypedDict, total=False):
    timeout: Duration
    heartbeat_timeout: Duration | None
    retry: Retry
    cancellable: bool
    limits: Iterable[Concurrency | Rate]


class ActivitySettings(AttemptSettings, total=False):
    queue: str


def _with(base: Options | None, settings: dict[str, Any]) -> Options | None:
    """None stands for all the defaults, which then cost nothing to send and store."""
    options = Options()
    if base is not None:
        options.CopyFrom(base)
    for name, value in settings.items():
        if name in ("timeout", "heartbeat_timeout"):
            limit = 0.0 if value is None else seconds(value, name)
            if value is not None and not limit:
                raise InvalidArgument(f"{name} is zero, so no attempt could succeed: give more")
            setattr(options, name, limit)
        elif name in ("queue", "idempotency_key"):
            setattr(options, name, "" if value is None else check_name(value, name))
        elif name == "cancellable":
            options.shielded = not value
        elif name == "retry" and isinstance(value, Retry):
            options.retry.CopyFrom(policy_of(value))
        elif name == "retry":
            raise InvalidArgument(f"retry is {value!r}: write retry=Retry(attempts=3)")
        elif name != "limits":
            raise TypeError(f"an activity has no option {name!r}")
    return options if options.ByteSize() else None


class Activity(Generic[P, R]):
    """A function whose calls from a workflow are retried and recorded. Always awaited."""

    def __init__(
        self,
        fn: Callable[P, Any],
        name: str,
        options: Options | None,
        signature: Signature,
        limits: Limits = (),
    ) -> None:
        functools.update_wrapper(self, fn)
        self.fn = fn
        self.name = name
        self._options = options
        self._signature = signature
        self._limits = limits
        self._result = f"the result of {name}"
        self._is_async = is_async(fn)

    @property
    def queue(self) -> str:
        return (self._options and self._options.queue) or "default"

    def __repr__(self) -> str:
        return f"<activity {self.name}>"

    def options(
        self, *, idempotency_key: str | None = None, **settings: Unpack[ActivitySettings]
    ) -> "Activity[P, R]":
        """The same activity, with these settings instead."""
        key = {} if idempotency_key is None else {"idempotency_key": idempotency_key}
        options = _with(self._options, {**settings, **key})
        limits = checked_limits(settings.get("limits", self._limits))
        return Activity(self.fn, self.name, options, self._signature, limits)

    async def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        instance = running_instance()
        if instance is None:
            call = functools.partial(self.fn, *args, **kwargs)
            return cast(R, await _run_once(self.name, self._options, call))
        arguments = self._signature.encode_args(args, kwargs)
        options = self._options
        if self._limits:
            options = with_limits(options, self._limits, *self._in_full(args, kwargs))
        step = instance.issue(KIND_ACTIVITY, self.name, arguments, options)
        shielded = options is not None and options.shielded
        codec = self._signature.result
        result: R = await run_step(instance, step, codec, self._result, ActivityError, shielded)
        return result

    def _in_full(self, args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """By position and with defaults, so that a limit's functions may name them as they like."""
        bound = inspect.signature(self.fn).bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.args, bound.kwargs


class _Decorator:
    def __init__(self, name: str | None, settings: dict[str, Any]) -> None:
        self._name = name
        self._options = _with(None, settings)
        self._limits = checked_limits(settings.get("limits", ()))

    @overload
    def __call__(self, fn: Callable[P, Coroutine[Any, Any, R]]) -> Activity[P, R]: ...
    @overload
    def __call__(self, fn: Callable[P, R]) -> Activity[P, R]: ...
    def __call__(self, fn: Callable[P, Any]) -> Activity[P, Any]:
        if not callable(fn):
            raise InvalidArgument("@activity takes its settings by keyword, as in name='charge'")
        name = check_name(self._name or getattr(fn, "__name__", ""), "the activity's name")
        if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
            raise InvalidArgument(f"activity {name} is a generator: return a value, or use emit()")
        return Activity(fn, name, self._options, Signature(fn, name), self._limits)


@overload
def activity(fn: Callable[P, Coroutine[Any, Any, R]], /) -> Activity[P, R]: ...
@overload
def activity(fn: Callable[P, R], /) -> Activity[P, R]: ...
@overload
def activity(*, name: str | None = None, **settings: Unpack[ActivitySettings]) -> _Decorator: ...
def activity(fn: Any = None, /, *, name: str | None = None, **settings: Any) -> Any:
    """Mark a function as an activity: `async def`, or plain `def` to run on a thread."""
    decorator = _Decorator(name, settings)
    return decorator if fn is None else decorator(fn)


@overload
async def step(
    name: str,
    fn: Callable[[], Awaitable[R]],
    *,
    result: Any = ...,
    idempotency_key: str | None = None,
    **settings: Unpack[AttemptSettings],
) -> R: ...
@overload
async def step(
    name: str,
    fn: Callable[[], R],
    *,
    result: Any = ...,
    idempotency_key: str | None = None,
    **settings: Unpack[AttemptSettings],
) -> R: ...
async def step(name: str, fn: Callable[[], Any], *, result: Any = ..., **settings: Any) -> Any:
    """Run a closure as an activity would be run. Its input is never stored.

    `result` is the type of its value; by default the closure's return annotation, else plain JSON.
    """
    check_name(name, "the step's name")
    if not callable(fn):
        if inspect.iscoroutine(fn):
            fn.close()
        raise InvalidArgument(f"step {name!r} needs a function to call: write `lambda: work(...)`")
    options = _with(None, settings) if settings else None
    if limits := checked_limits(settings.get("limits", ())):
        options = with_limits(options, limits, (), {})
    codec = _result_codec(fn, name) if result is ... else codec_for(result)
    if (instance := running_instance()) is None:
        return await _run_once(name, options, fn)
    number = instance.issue(KIND_INLINE, name, None, options)
    instance.closures[number] = fn, codec
    shielded = options is not None and options.shielded
    try:
        what = f"the result of step {name!r}"
        return await run_step(instance, number, codec, what, ActivityError, shielded)
    finally:
        del instance.closures[number]


def is_async(fn: Any) -> bool:
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


def _result_codec(fn: Callable[[], Any], name: str) -> Codec:
    target = fn.func if isinstance(fn, functools.partial) else fn
    annotation = getattr(target, "__annotations__", {}).get("return", Any)
    if not isinstance(annotation, str):
        return codec_for(annotation)

    def returns_the_same() -> None: ...

    returns_the_same.__annotations__ = {"return": annotation}
    returns_the_same.__wrapped__ = getattr(target, "fn", target)  # type: ignore[attr-defined]
    returns_the_same.__signature__ = inspect.Signature()  # type: ignore[attr-defined]
    return Signature(returns_the_same, f"step {name!r}").result


async def _run_once(name: str, options: Options | None, call: Callable[[], Any]) -> Any:
    """Outside a workflow. Inside another activity, it is part of that one's attempt."""
    key = (options and options.idempotency_key) or uuid4().hex
    outer = None if options and options.idempotency_key else current_activity.get()
    token = current_activity.set(outer or ActivityInfo(name, key))
    try:
        value = call() if is_async(call) else await asyncio.to_thread(call)
        return await value if inspect.isawaitable(value) else value
    finally:
        current_activity.reset(token)
