"""Makes anyio's cancel scopes, task groups and locks fit for replay, inside workflows only.

- A cancelled scope cancels its tasks again on every pass of the loop, until they have left it. If
  one is waiting something out, the loop never comes to rest, and so never gets what it waits for.
- A scope keeps its inner scopes in a set, and so cancels them in the order of their addresses.
- A task group drops a cancel from outside when a child fails, as asyncio's does.
- Threads, and locks that runs share, go past the loop's own checks.
"""

import asyncio
import importlib
from asyncio import _get_running_loop
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import Any
from weakref import WeakSet

from retoma._replay.loop.base import RepeatableLoop
from retoma._replay.loop.cancels import leave_group, note_entry, tasks_behind
from retoma._replay.loop.frames import await_chain
from retoma._replay.loop.sharing import refuse_shared

# A scope rests after this many cancels in a row have moved nothing. Under the first semantics it
# never did, so there it rests only when the run would surely have been blocked for spinning.
_FUTILE_CANCELS = 16
_FUTILE_CANCELS_AT_FIRST = 1000


class _InnerScopes(dict[Any, None]):
    """Replaces a scope's set of inner scopes. It keeps their order, and the scope's progress."""

    position: object = None
    futile_cancels = 0
    resting = False

    def add(self, scope: Any) -> None:
        self[scope] = None

    def remove(self, scope: Any) -> None:
        del self[scope]

    def discard(self, scope: Any) -> None:
        self.pop(scope, None)


def _init_scope(loop: RepeatableLoop, stock: Any, scope: Any, *args: Any, **kwargs: Any) -> None:
    stock(scope, *args, **kwargs)
    scope._child_scopes = _InnerScopes()


def _deliver_cancellation(loop: RepeatableLoop, stock: Any, scope: Any, origin: Any) -> Any:
    state = scope._child_scopes
    if origin is not scope or not isinstance(state, _InnerScopes):
        return stock(scope, origin)
    state.resting = False
    tasks = list(_tasks_in_reach(scope))
    position = loop.steps, [(task, _position_of(task)) for task in tasks]
    state.futile_cancels = state.futile_cancels + 1 if position == state.position else 0
    state.position = position if tasks else None
    most = _FUTILE_CANCELS if loop.semantics >= 2 else _FUTILE_CANCELS_AT_FIRST
    if not tasks or state.futile_cancels < most:
        return stock(scope, origin)
    waiters = [task._fut_waiter for task in tasks]
    if any(waiter is None or waiter.done() for waiter in waiters):
        scope._cancel_handle = loop.call_soon(scope._deliver_cancellation, scope)
    else:
        scope._cancel_handle, state.resting = None, True
        for waiter in waiters:
            waiter.add_done_callback(partial(_resume, scope))
    return True


def _resume(scope: Any, _: object = None) -> None:
    if scope._child_scopes.resting:
        scope._deliver_cancellation(scope)


def _tasks_in_reach(scope: Any) -> Iterator[Any]:
    """Yield the unfinished tasks that a scope cancels, and those that they pass a cancel to."""
    unseen = list(scope._tasks)
    while unseen:
        if not (task := unseen.pop()).done():
            yield task
            unseen += tasks_behind(task._fut_waiter)
    for inner in scope._child_scopes:
        if not inner.shield and not inner.cancel_called:
            yield from _tasks_in_reach(inner)


def _position_of(task: "asyncio.Task[Any]") -> list[tuple[object, int]]:
    return [(frame.f_code, frame.f_lasti) for _, frame in await_chain(task.get_coro()) if frame]


def _spawn(loop: RepeatableLoop, stock: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
    scope = group.cancel_scope
    spawned = stock(group, *args, **kwargs)
    while scope is not None:
        if getattr(scope._child_scopes, "resting", False):
            loop.call_soon(_resume, scope)
        scope = scope._parent_scope
    return spawned


def _enter_group(loop: RepeatableLoop, stock: Any, group: Any) -> Any:
    note_entry(group)
    return stock(group)


def _exit_group(loop: RepeatableLoop, stock: Any, group: Any, *exc_info: Any) -> Any:
    return leave_group(group, stock(group, *exc_info))


def _acquire_lock(loop: RepeatableLoop, stock: Any, lock: Any) -> Any:
    if (holder := lock._owner_task) is not None and holder.get_loop() is not loop:
        refuse_shared(loop, "anyio.Lock")
    return stock(lock)


class _SemaphoreWaiters(deque[Any]):
    """Replaces a semaphore's queue of waiters, and knows which runs have taken the semaphore."""

    takers: WeakSet[RepeatableLoop]


def _acquire_semaphore(loop: RepeatableLoop, stock: Any, semaphore: Any) -> Any:
    if not isinstance(semaphore._waiters, _SemaphoreWaiters):
        semaphore._waiters = _SemaphoreWaiters(semaphore._waiters)
        semaphore._waiters.takers = WeakSet()
    takers = semaphore._waiters.takers
    if not semaphore.value and any(each is not loop and not each.is_closed() for each in takers):
        refuse_shared(loop, "anyio.Semaphore (as behind an agent's max_concurrency)")
    takers.add(loop)
    return stock(semaphore)


def _acquire_capacity(loop: RepeatableLoop, stock: Any, limiter: Any, borrower: Any) -> Any:
    holders = (each for each in limiter._borrowers if isinstance(each, asyncio.Task))
    if not limiter.available_tokens and any(each.get_loop() is not loop for each in holders):
        refuse_shared(loop, "anyio.CapacityLimiter")
    return stock(limiter, borrower)


def _run_in_thread(loop: RepeatableLoop, stock: Any, *args: Any, **kwargs: Any) -> Any:
    loop.refuse_threads("anyio.to_thread.run_sync")


def _divert(owner: Any, name: str, in_workflow: Callable[..., Any]) -> None:
    # These are anyio's private parts, so a release that lacks one is left as it is.
    if (stock := getattr(owner, name, None)) is None:
        return
    is_bound = hasattr(stock, "__self__")
    function = stock.__func__ if is_bound else stock

    @wraps(function)
    def pick(*args: Any, **kwargs: Any) -> Any:
        if isinstance(loop := _get_running_loop(), RepeatableLoop):
            return in_workflow(loop, function, *args, **kwargs)
        return function(*args, **kwargs)

    setattr(owner, name, classmethod(pick) if is_bound else pick)


def adapt_anyio() -> None:
    """Adapt anyio if it is installed. Waiting for its import would miss one inside a workflow."""
    try:
        backend = importlib.import_module("anyio._backends._asyncio")
    except ImportError:
        return
    for kind, name, in_workflow in (
        ("CancelScope", "__init__", _init_scope),
        ("CancelScope", "_deliver_cancellation", _deliver_cancellation),
        ("TaskGroup", "_spawn", _spawn),
        ("TaskGroup", "__aenter__", _enter_group),
        ("TaskGroup", "__aexit__", _exit_group),
        ("Lock", "acquire", _acquire_lock),
        ("Semaphore", "acquire", _acquire_semaphore),
        ("Semaphore", "acquire_nowait", _acquire_semaphore),
        ("CapacityLimiter", "acquire_on_behalf_of_nowait", _acquire_capacity),
        ("AsyncIOBackend", "run_sync_in_worker_thread", _run_in_thread),
    ):
        if (owner := getattr(backend, kind, None)) is not None:
            _divert(owner, name, in_workflow)
