"""Lays out a timeline's rows on one time axis."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from retoma.v1.run_service_pb2 import PendingStep, RunDescription
from retoma_server.views.timeline import OPEN, Row
from retoma_server.web.console.axis import Axis

_ATTEMPTED = ("activity", "inline")
_WARNINGS = ("blocked", "stopping", "rejected", "cleanup_cut", "unread", "warning")
_MOST_DRAWN_ATTEMPTS = 30
_THINNEST = 0.7


class Span(NamedTuple):
    """Describes a stretch of a row's time that is drawn in one style."""

    style: str
    began: float
    ended: float


class Bar(NamedTuple):
    """Describes a span as it is drawn, in percent of the axis's width."""

    style: str
    left: float
    width: float


class Line(NamedTuple):
    """Holds a timeline's row with all that the chart shows for it."""

    row: Row
    pending: PendingStep | None
    # What it is doing or how it ended, in a word or two.
    state: str
    style: str
    took: float | None
    spans: list[Span]


class Chart:
    """Turns the rows of a run into lines and bars on a shared axis."""

    def __init__(self, rows: Sequence[Row], described: RunDescription) -> None:
        run = described.run
        self._now = run.closed_at or described.now
        pending = {step.step: step for step in described.pending}
        self.lines = [self._line(row, pending.get(row.step)) for row in rows]
        moments = [at for line in self.lines for span in line.spans for at in span[1:]]
        moments = moments or [self._now]
        shows_deadline = run.deadline >= min(moments)
        self.axis = Axis([*moments, run.deadline] if shows_deadline else moments)
        self.deadline = self.axis.place(run.deadline) if shows_deadline else None

    def bars(self, line: Line) -> Iterator[Bar]:
        for style, began, ended in line.spans:
            left = self.axis.place(began)
            yield Bar(style, left, round(max(self.axis.place(ended) - left, _THINNEST), 2))

    def _line(self, row: Row, pending: PendingStep | None) -> Line:
        state, style = row.state.replace("_", " "), row.state
        if row.state == OPEN:
            state = pending.state if pending else "pending" if row.step else "waiting"
            state = "running" if row.kind == "update" else state
            style = "running" if row.kind in (*_ATTEMPTED, "child", "update") else "waiting"
        elif row.kind in _WARNINGS:
            style = "blocked"
        elif row.kind == "signal" or (row.kind in ("hook", "wait_event") and style == "completed"):
            state, style = "answered" if row.kind == "hook" else "received", "answered"
        elif row.kind == "timer" and row.name and row.state == "cancelled":
            state = "not needed"
        if row.inherited:
            state, style = "reused", "reused"
        took = (
            max(0.0, (row.ended or self._now) - row.began)
            if row.step or row.key or not row.ended
            else None
        )
        return Line(row, pending, state, style, took, list(self._spans(row, pending, style)))

    def _spans(self, row: Row, pending: PendingStep | None, style: str) -> Iterator[Span]:
        end = row.ended or self._now
        if row.kind not in _ATTEMPTED or row.inherited:
            yield Span(style, row.began, end)
            return
        yield Span("idle", row.began, end)
        for attempt in row.failed_attempts[-_MOST_DRAWN_ATTEMPTS:]:
            yield Span("failed", attempt.began or attempt.ended, attempt.ended)
        if row.ended:
            yield Span(style, row.attempt_began or row.ended, end)
        elif pending and pending.state == "running":
            yield Span(style, pending.since, end)
