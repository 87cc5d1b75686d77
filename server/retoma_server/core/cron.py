"""Computes the instants that a cron expression names in a time zone."""

import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from difflib import get_close_matches
from functools import cache
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from cronsim import CronSim, CronSimError

from retoma._shared.errors import InvalidArgument

_NAMED = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_VALUES = {
    "minute": "0 to 59",
    "hour": "0 to 23",
    "day-of-month": "1 to 31 or L, and a day that one of its months has",
    "month": "1 to 12 or JAN to DEC",
    "day-of-week": "0 to 7 or SUN to SAT",
}
_FORM = (
    "give minute, hour, day of month, month and day of week, as in '30 9 * * MON-FRI', "
    "or one of @hourly, @daily, @weekly, @monthly and @yearly"
)
# The capital keeps out `localtime`, which is another zone on each server.
_ZONE = re.compile(r"[A-Z][\w+-]{0,30}(/[\w+-]{1,30}){0,2}", re.ASCII)


def instants(cron: str, timezone: str, after: float) -> Iterator[float]:
    """Yield the expression's instants after `after`, in order and each once."""
    for instant in _near(_NAMED.get(cron, cron), ZoneInfo(timezone), after):
        if instant > after:
            yield (after := instant)


def _near(cron: str, zone: ZoneInfo, start: float) -> Iterator[float]:
    """Yield the instants from `start` or a little earlier.

    cronsim is given only the wall clock. Given a zone, it loops for ever where the clocks change
    in the middle of an hour, as in Pacific/Chatham.
    """
    is_fixed = not any(field.startswith("*") for field in cron.split()[:2])
    wall = datetime.fromtimestamp(start, zone).replace(tzinfo=None)
    first, second = _readings(wall, zone)
    repeats: deque[float] = deque()
    # In an hour that repeats, times that the wall clock has passed will come again.
    for moment in CronSim(cron, wall - timedelta(seconds=second - first)):
        first, second = _readings(moment, zone)
        if second < first and not is_fixed:
            continue
        while second < first:
            moment += timedelta(minutes=1)
            first, second = _readings(moment, zone)
        while repeats and repeats[0] < first:
            yield repeats.popleft()
        yield first
        if second > first and not is_fixed:
            repeats.append(second)


def _readings(wall: datetime, zone: ZoneInfo) -> tuple[float, float]:
    """Return the two instants that a time on the wall clock can mean.

    They are equal, except that they rise for a time that repeats and fall for one that is skipped.
    """
    return (
        wall.replace(tzinfo=zone, fold=0).timestamp(),
        wall.replace(tzinfo=zone, fold=1).timestamp(),
    )


def check_cron(text: str, now: float) -> str:
    """Check an expression, and return it in the one spelling by which two are compared."""
    fields = text.split()
    if len(fields) == 1 and (name := fields[0].lower()) in _NAMED:
        return name
    what = f"the cron expression {text!r:.80}"
    if len(fields) == 1 and (near := get_close_matches(fields[0].lower(), _NAMED, n=1)):
        raise InvalidArgument(f"{what} is unknown. Did you mean {near[0]!r}?")
    if len(fields) != len(_VALUES):
        count = f"{len(fields)} field{'s' * (len(fields) != 1)}"
        raise InvalidArgument(f"{what} has {count}, and needs 5: {_FORM}")
    cron = " ".join(fields).upper()
    try:
        first = next(instants(cron, "UTC", now), None)
    except CronSimError as error:
        field = str(error).removeprefix("Bad ")
        values = f"{_VALUES[field]}, or * for any" if field in _VALUES else _FORM
        raise InvalidArgument(f"{what} has a bad {field} field: use {values}") from None
    if first is None:
        raise InvalidArgument(f"{what} never comes due: check its days and months")
    return cron


def check_timezone(name: str) -> str:
    if _ZONE.fullmatch(name):
        with suppress(ZoneInfoNotFoundError, ValueError, OSError):
            return ZoneInfo(name).key
    spellings = _spellings()
    near = get_close_matches(name.strip().lower().replace(" ", "_"), spellings, n=1, cutoff=0.8)
    hint = f". Did you mean {spellings[near[0]]!r}?" if near else ""
    raise InvalidArgument(
        f"there is no time zone {name!r:.80}: give an IANA name, such as 'Europe/Berlin'{hint}"
    )


@cache
def _spellings() -> dict[str, str]:
    """Index each zone by its city, and by its name in lower case."""
    zones = sorted(filter(_ZONE.fullmatch, available_timezones()))
    cities = {zone.rpartition("/")[2].lower(): zone for zone in zones}
    return cities | {zone.lower(): zone for zone in zones}
