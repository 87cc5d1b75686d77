"""What workloads are made of: the registry, bounded loops, checks and percentiles."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from .adapters import Adapter, Target


class WrongResult(Exception):
    pass


@dataclass(frozen=True)
class Trial:
    """One workload's turn on one system."""

    adapter: Adapter
    target: Target
    count: int
    quick: bool = False

    @property
    def warm_up(self):
        return max(1, self.count // 10)


@dataclass(frozen=True)
class Workload:
    name: str
    run: Callable[[Trial], Awaitable[dict[str, float]]]
    counts: dict[str, int]
    quick_count: int
    timeout: float
    # It gets a system started for it alone, whose servers have these extra flags.
    alone: bool
    server_flags: tuple[str, ...]
    # It takes minutes, so it runs only when named.
    long: bool
    # The workload that it is compared with, and so follows at once.
    beside: str

    def count(self, engine, quick):
        return self.quick_count if quick else self.counts[engine]


WORKLOADS: dict[str, Workload] = {}


def workload(
    name, *, quick, timeout=120, alone=False, server_flags=(), long=False, beside="", **counts
):
    """Register a workload for the engines given a count, as in `retoma=1000`.

    It returns its figures by label, unit included, and fails after `timeout` seconds.
    """

    def register(run):
        WORKLOADS[name] = Workload(
            name, run, counts, quick, timeout, alone, server_flags, long, beside
        )
        return run

    return register


def verify(found, expected):
    if found != expected:
        raise WrongResult(f"expected {expected!r}, got {found!r}")


def percentile(samples, percent):
    """Nearest rank, so always a value that was measured."""
    return sorted(samples)[math.ceil(len(samples) * percent / 100) - 1]


async def repeat(action, items, *, in_flight=1, seconds=math.inf):
    """Results of `action(item)`, in order of completion. None begins after `seconds`."""
    remaining, results = iter(items), []
    stop = time.perf_counter() + seconds

    async def lane():
        for item in remaining:
            results.append(await action(item))
            if time.perf_counter() > stop:
                return

    async with asyncio.TaskGroup() as group:
        for _ in range(in_flight):
            group.create_task(lane())
    return results


class Stopwatch:
    def __init__(self):
        self._began = time.perf_counter()

    @property
    def seconds(self):
        return time.perf_counter() - self._began

    @property
    def ms(self):
        return self.seconds * 1000
