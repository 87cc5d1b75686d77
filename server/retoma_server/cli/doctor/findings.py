"""Defines the outcome of one check."""

import re
from dataclasses import dataclass
from typing import Literal

from retoma._shared.durations import describe

# Clocks that NTP keeps are far closer than this.
_TOLERATED_SKEW = 2.0
# The remedy is the last sentence, which no ellipsis begins, or else follows the last colon.
_CAUSE_AND_REMEDY = (r"(.*[^.])\. (.*)", r"(.+): (.*)")


@dataclass(frozen=True)
class Finding:
    """Says what one check found. A fault keeps Retoma from working or from keeping its promises."""

    check: str
    status: Literal["ok", "warning", "fault", "skipped"]
    detail: str
    remedy: str = ""


def from_refusal(check: str, error: Exception | str) -> Finding:
    """Make a fault of one of Retoma's errors, which end in their remedy."""
    for form in _CAUSE_AND_REMEDY:
        if parts := re.fullmatch(form, str(error), re.DOTALL):
            return Finding(check, "fault", parts[1], parts[2].rstrip("."))
    return Finding(check, "fault", str(error), "see the server's log")


def compare_clocks(check: str, whose: str, earliest: float, latest: float, truth: float) -> Finding:
    """Compare a clock with the database's `truth`, which was read between two readings of it."""
    skew = earliest - truth if earliest > truth else min(latest - truth, 0.0)
    if abs(skew) <= _TOLERATED_SKEW:
        near = describe(_TOLERATED_SKEW)
        return Finding(check, "ok", f"{whose} is within {near} of the database's")
    way = "ahead of" if skew > 0 else "behind"
    return Finding(
        check,
        "warning",
        f"{whose} is {describe(round(abs(skew)))} {way} the database's, which timers follow",
        "run NTP on both hosts, and have it slew the database's clock",
    )
