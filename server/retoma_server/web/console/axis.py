"""Scales time for the console's chart.

The axis is linear but for a few long stretches in which nothing happened, which it shortens: two
days' wait for an answer would leave no room for the work.
"""

from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

from retoma._shared.durations import describe

_MOST_BREAKS = 3
_SHORTEST_BREAK = 30.0
# A stretch is shortened if it lasts this many times as long as all that is drawn to scale.
_DOMINANCE = 4
# Its width then, as a share of what is drawn to scale.
_BREAK_SHARE = 0.3
_LABEL_WIDTH = 14
_TICKS = [unit * n for unit in (0.001, 0.01, 0.1) for n in (1, 2, 5)]
_TICKS += [unit * n for unit in (1, 60) for n in (1, 2, 5, 10, 15, 30)]
_TICKS += [3600 * n for n in (1, 2, 3, 6, 12)] + [86400 * 2**n for n in range(16)]


class Break(NamedTuple):
    """Describes an idle stretch that the axis draws shorter than it was."""

    left: float
    width: float
    seconds: float


class Axis:
    """Places moments on a time axis, in percent of its width."""

    def __init__(self, moments: Iterable[float]) -> None:
        ordered = sorted(set(moments))
        self.start = ordered[0]
        to_scale = left = max(ordered[-1] - self.start, 0.001)
        longest = sorted(pairwise(ordered), key=lambda gap: gap[0] - gap[1])[:_MOST_BREAKS]
        self._shortened: list[tuple[float, float]] = []
        for count, (began, ended) in enumerate(longest, 1):
            left -= ended - began
            if left >= 0.001 and ended - began > max(left * _DOMINANCE, _SHORTEST_BREAK):
                self._shortened, to_scale = sorted(longest[:count]), left
        self._break_width = to_scale * _BREAK_SHARE
        self._width = (to_scale + self._break_width * len(self._shortened)) * 1.02

        self.breaks = [
            Break(self.place(began), round(self.place(ended) - self.place(began), 2), ended - began)
            for began, ended in self._shortened
        ]
        # After a break, offsets would be long numbers that differ only in their last digits.
        edge = (self.breaks[0].left if self.breaks else 100) - _LABEL_WIDTH
        step = next((tick for tick in _TICKS if self._width / tick <= 5), _TICKS[-1])
        self.ticks = [
            (round(place, 2), f"+{describe(step * n)}" if n else "0")
            for n in range(5)
            if (place := step * n / self._width * 100) < edge
        ]

    def place(self, moment: float) -> float:
        offset = moment - self.start
        for began, ended in self._shortened:
            inside = min(max(moment - began, 0), ended - began)
            offset -= inside * (1 - self._break_width / (ended - began))
        return round(min(max(offset / self._width, 0), 1) * 100, 2)
