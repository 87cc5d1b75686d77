"""The instants that a cron expression names in a time zone."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from difflib import get_close_matches
from functools import cache
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from cronsim import CronSim, CronSimError

from retoma._errors import InvalidArgument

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
    """In order, and each once."""
    start = datetime.fromtimestamp(after, ZoneInfo(timezone))
    for moment in CronSim(_NAMED.get(cron, cron), start):
        # In an hour that repeats, the next time on the wall clock may have passed already.
        if (instant := moment.timestamp()) > after:
            yield (after := instant)


def check_cron(text: str, now: float) -> str:
    """The expression, in the one spelling by which two are compared."""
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
    except (AssertionError, TypeError):  # cronsim's answer to a step after `#`, as in `1#2/3`
        raise InvalidArgument(f"{what} cannot be read: {_FORM}") from None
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
    """Each zone under its city, and under its name in lower case."""
    zones = sorted(filter(_ZONE.fullmatch, available_timezones()))
    cities = {zone.rpartition("/")[2].lower(): zone for zone in zones}
    return cities | {zone.lower(): zone for zone in zones}
