"""Makes stock asyncio act alike in every process and Python version, inside workflows only.

- `as_completed` starts bare coroutines in the order of their addresses, and before 3.13 not until
  it is iterated.
- `wait` and `as_completed` keep futures in sets, so each needs a repeatable hash.
- On 3.11 alone, `wait_for` starts a task and `gather` yields even if everything is done.
- Before 3.13, a cancelled `Condition.wait` does not wake the next waiter, and a `TaskGroup` with a
  failed child leaves its own cancel counted against the parent, which breaks an outer `timeout`.

Under the first semantics one difference remains, which `cancels` fixes for later runs. If a
task is cancelled from outside while a child of its `TaskGroup` fails, and it catches the group's
error, only 3.13 and later cancel it again.

`from asyncio import wait_for` usually runs before Retoma is imported, so replacing the names would
miss it. Each function's code is replaced instead, by code that calls a copy of the original
unless a workflow is running.
"""

import asyncio
import concurrent.futures
import inspect
import itertools
import sys
import threading
from collections.abc import Callable, Iterable
from functools import cache, partial
from types import FunctionType
from typing import Any, cast

from retoma._replay.loop.anyio_patches import adapt_anyio
from retoma._replay.loop.base import RepeatableLoop
from retoma._replay.loop.cancels import NeverCancelling, NumberedTask, leave_group, note_entry
from retoma._replay.loop.sharing import adapt_primitives, require_own


def _repeatable_hash(future: Any) -> int:
    # Numbered when first hashed, because asyncio makes futures of its own, never hashed, and how
    # many depends on its version.
    number: int | None = getattr(future, "_retoma_number", None)
    if number is None:
        loop = getattr(future, "_loop", None)
        if not isinstance(loop, RepeatableLoop):
            return object.__hash__(future)
        number = future._retoma_number = next(loop._future_numbers)
    return number


class NumberedFuture(asyncio.Future[Any]):
    """This future hashes by a number that is the same on replay, and not by its address."""

    __slots__ = ("_retoma_number",)
    __hash__ = _repeatable_hash


def _require_repeatable(loop: RepeatableLoop, function: str, awaitables: Iterable[Any]) -> None:
    require_own(loop, awaitables)
    for awaitable in awaitables:
        if asyncio.isfuture(awaitable) and type(awaitable).__hash__ is object.__hash__:
            loop.refuse(
                f"asyncio.{function}() would order a bare Future() or Task() differently on "
                "replay. Make it with asyncio.get_running_loop().create_future() or "
                "asyncio.create_task()."
            )


def _is_collection(candidate: Any) -> bool:
    return isinstance(candidate, Iterable) and not inspect.isawaitable(candidate)


def _wait(loop: RepeatableLoop, stock: Any, fs: Any, **options: Any) -> Any:
    if _is_collection(fs):
        fs = list(fs)
        _require_repeatable(loop, "wait", fs)
    return stock(fs, **options)


def _as_completed(loop: RepeatableLoop, stock: Any, fs: Any, timeout: float | None) -> Any:
    if not _is_collection(fs):
        return stock(fs, timeout=timeout)
    awaitables = dict.fromkeys(fs)
    _require_repeatable(loop, "as_completed", awaitables)
    if isinstance(fs, set | frozenset) and not all(map(asyncio.isfuture, fs)):
        loop.refuse(
            "asyncio.as_completed() would start a set of coroutines in another order on replay. "
            "Pass a list."
        )
    results = stock([asyncio.ensure_future(each) for each in awaitables], timeout=timeout)
    if inspect.isgenerator(results):  # its timeout starts with the first item
        return itertools.chain(list(itertools.islice(results, 1)), results)
    return results


async def _wait_for(loop: RepeatableLoop, stock: Any, fut: Any, timeout: float | None) -> Any:
    if timeout is not None and timeout <= 0:
        return await stock(fut, timeout)
    async with asyncio.timeout(timeout):
        return await fut


def _gather(loop: RepeatableLoop, stock: Any, *awaitables: Any, **options: Any) -> Any:
    require_own(loop, awaitables)
    if sys.version_info >= (3, 12):
        return stock(*awaitables, **options)
    ready = loop._ready
    already_queued = len(ready)
    outer = stock(*awaitables, **options)
    for handle in reversed([ready.pop() for _ in range(len(ready) - already_queued)]):
        if getattr(handle._callback, "__qualname__", "") == "gather.<locals>._done_callback":
            handle._callback(*handle._args)
        else:
            ready.append(handle)
    return outer


async def _condition_wait(loop: RepeatableLoop, stock: Any, condition: asyncio.Condition) -> Any:
    try:
        return await stock(condition)
    except asyncio.CancelledError:
        condition.notify()
        raise


def _wrap_future(loop: RepeatableLoop, stock: Any, /, future: Any, **options: Any) -> Any:
    if isinstance(future, concurrent.futures.Future) and (loop.semantics >= 2 or not future.done()):
        loop.refuse_threads("asyncio.wrap_future")
    return stock(future, **options)


def _group_enter(loop: RepeatableLoop, stock: Any, group: Any) -> Any:
    note_entry(group)
    return stock(group)


def _group_exit(loop: RepeatableLoop, stock: Any, group: Any, *exc_info: Any) -> Any:
    if sys.version_info < (3, 13):
        return leave_group(group, _exit_and_uncancel(stock, group, *exc_info))
    if loop.semantics >= 2 and isinstance(group._parent_task, NumberedTask):
        group._parent_task = NeverCancelling(group._parent_task)
    return leave_group(group, stock(group, *exc_info))


async def _exit_and_uncancel(stock: Any, group: Any, *exc_info: Any) -> Any:
    parent = group._parent_task
    stock_will_uncancel = group._parent_cancel_requested
    try:
        return await stock(group, *exc_info)
    except BaseExceptionGroup:
        if group._parent_cancel_requested and not stock_will_uncancel:
            parent.uncancel()
        raise


# This code runs with asyncio's globals, so all that it needs arrives as the default of `_pick`.


async def wait(fs: Any, *, timeout: Any, return_when: Any, _pick: Any) -> Any:
    return await _pick()(fs, timeout=timeout, return_when=return_when)


def as_completed(fs: Any, *, timeout: Any, _pick: Any) -> Any:
    return _pick()(fs, timeout=timeout)


async def wait_for(fut: Any, timeout: Any, *, _pick: Any) -> Any:
    return await _pick()(fut, timeout)


def gather(*coros_or_futures: Any, return_exceptions: Any, _pick: Any) -> Any:
    return _pick()(*coros_or_futures, return_exceptions=return_exceptions)


async def condition_wait(self: Any, *, _pick: Any) -> Any:
    return await _pick()(self)


def wrap_future(future: Any, *, loop: Any, _pick: Any) -> Any:
    return _pick()(future, loop=loop)


async def group_enter(self: Any, *, _pick: Any) -> Any:
    return await _pick()(self)


async def group_exit(self: Any, et: Any, exc: Any, tb: Any, *, _pick: Any) -> Any:
    return await _pick()(self, et, exc, tb)


def _divert(function: Any, entry: Callable[..., Any], in_workflow: Callable[..., Any]) -> None:
    function = inspect.unwrap(function)
    stock = FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
    stock.__kwdefaults__ = function.__kwdefaults__

    def pick() -> Callable[..., Any]:
        loop = asyncio._get_running_loop()
        return partial(in_workflow, loop, stock) if isinstance(loop, RepeatableLoop) else stock

    function.__signature__ = inspect.signature(stock)
    function.__kwdefaults__ = {**(stock.__kwdefaults__ or {}), "_pick": pick}
    function.__code__ = entry.__code__


_adapting = threading.Lock()


@cache
def adapt_asyncio() -> None:
    """Patch asyncio, once.

    This waits for the first run, so that a process that is only a client is not touched.
    """
    gathering_future = cast(Any, asyncio.tasks)._GatheringFuture
    with _adapting:
        if gathering_future.__hash__ is _repeatable_hash:
            return
        gathering_future.__hash__ = _repeatable_hash
        _divert(asyncio.tasks.wait, wait, _wait)
        _divert(asyncio.tasks.as_completed, as_completed, _as_completed)
        _divert(asyncio.tasks.gather, gather, _gather)
        _divert(asyncio.futures.wrap_future, wrap_future, _wrap_future)
        _divert(asyncio.TaskGroup.__aenter__, group_enter, _group_enter)
        _divert(asyncio.TaskGroup.__aexit__, group_exit, _group_exit)
        if sys.version_info < (3, 13):
            _divert(asyncio.Condition.wait, condition_wait, _condition_wait)
        if sys.version_info < (3, 12):
            _divert(asyncio.tasks.wait_for, wait_for, _wait_for)
        adapt_primitives()
        adapt_anyio()
