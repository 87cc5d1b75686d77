"""Where a timeline's rows lie on one time axis, in percent of its width."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from retoma._durations import describe
from retoma.v1.run_service_pb2 import PendingStep, RunDescription
from retoma_server.timeline import OPEN, Row

_ATTEMPTED = ("activity", "inline")
_MOST_DRAWN_ATTEMPTS = 30
_THINNEST = 0.7
# A deadline further off than this many times the rows' span would squash them. It is drawn at
# the edge instead.
_FURTHEST_DEADLINE = 6
_TICKS = [unit * n for unit in (0.001, 0.01, 0.1) for n in (1, 2, 5)]
_TICKS += [unit * n for unit in (1, 60) for n in (1, 2, 5, 10, 15, 30)]
_TICKS += [3600 * n for n in (1, 2, 3, 6, 12)] + [86400 * 2**n for n in range(16)]


class Bar(NamedTuple):
    style: str
    left: float
    width: float


@dataclass(frozen=True)
class Line:
    row: Row
    pending: PendingStep | None
    # What it is doing or how it ended, in a word or two.
    state: str
    style: str
    took: float | None
    bars: list[Bar]


class Chart:
    def __init__(self, rows: Sequence[Row], described: RunDescription) -> None:
        run = described.run
        self._now = run.closed_at or described.now
        self.start = min((row.began for row in rows), default=run.created_at)
        end = max((row.ended or self._now for row in rows), default=self._now)
        span = max(end - self.start, 0.001)
        ahead = run.deadline - self.start
        self.deadline_is_beyond = ahead > span * _FURTHEST_DEADLINE
        self._span = (span if self.deadline_is_beyond else max(span, ahead)) * 1.03
        self.deadline = min(self._place(run.deadline), 99.8) if ahead >= 0 else None
        step = next((tick for tick in _TICKS if self._span / tick <= 5), _TICKS[-1])
        self.ticks = [
            (place, f"+{describe(step * n)}" if n else "0")
            for n in range(5)
            if (place := self._place(self.start + step * n)) < 90
        ]
        pending = {step.step: step for step in described.pending}
        self.lines = [self._line(row, pending.get(row.step)) for row in rows]

    def _line(self, row: Row, pending: PendingStep | None) -> Line:
        state, style = row.state.replace("_", " "), row.state
        if row.state == OPEN:
            state = pending.state if pending else "pending" if row.step else "waiting"
            style = "running" if row.kind in (*_ATTEMPTED, "child") else "waiting"
        elif row.kind in ("blocked", "stopping", "rejected", "cleanup_cut", "unread"):
            style = "blocked"
        elif row.kind == "signal" or (row.kind in ("hook", "wait_event") and style == "completed"):
            state, style = "received" if row.kind == "signal" else "answered", "answered"
        elif row.kind == "timer" and row.name and row.state == "cancelled":
            state = "not needed"
        if row.inherited:
            state, style = "reused", "reused"
        took = max(0.0, (row.ended or self._now) - row.began) if row.step or not row.ended else None
        bars = [self._bar(*span) for span in self._spans(row, pending, style)]
        return Line(row, pending, state, style, took, bars)

    def _spans(
        self, row: Row, pending: PendingStep | None, style: str
    ) -> Iterator[tuple[str, float, float]]:
        end = row.ended or self._now
        if row.kind not in _ATTEMPTED:
            yield style, row.began, end
            return
        yield "idle", row.began, end
        for attempt in row.failed_attempts[-_MOST_DRAWN_ATTEMPTS:]:
            yield "failed", attempt.began or attempt.ended, attempt.ended
        if row.ended:
            yield style, row.attempt_began or row.ended, end
        elif pending and pending.state == "running":
            yield style, pending.since, end

    def _bar(self, style: str, began: float, ended: float) -> Bar:
        left = min(self._place(began), 100 - _THINNEST)
        return Bar(style, left, round(max(self._place(ended) - left, _THINNEST), 2))

    def _place(self, moment: float) -> float:
        return round(min(max((moment - self.start) / self._span, 0), 1) * 100, 2)
