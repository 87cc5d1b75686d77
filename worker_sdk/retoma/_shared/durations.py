"""Parses durations as people write them, and formats them for people to read."""

import re
from datetime import timedelta
from decimal import Decimal
from functools import lru_cache
from numbers import Real
from typing import NoReturn, TypeAlias

from retoma._shared.errors import InvalidArgument

Duration: TypeAlias = float | timedelta | str

MAX_SECONDS = 100 * 365.25 * 86400
_MAX_TEXT = 100
_FORMS = 'give seconds, a timedelta, or text such as "30s", "1h 30m" or "2 days"'

_UNITS = {
    spelling: Decimal(size)
    for size, spellings in {
        "0.000001": "us µs μs microsecond microseconds",
        "0.001": "ms msec msecs millis millisecond milliseconds",
        "1": "s sec secs second seconds",
        "60": "m min mins minute minutes",
        "3600": "h hr hrs hour hours",
        "86400": "d day days",
        "604800": "w wk wks week weeks",
    }.items()
    for spelling in spellings.split()
}
_CALENDAR_UNITS = {"mo", "mos", "mon", "month", "months", "y", "yr", "yrs", "year", "years"}
_CALENDAR = 'is ambiguous, as months and years vary in length: count days, as in "30 days"'

_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_BARE = re.compile(rf"{_NUMBER}(?:[eE][+-]?[0-9]+)?")
_TERM = re.compile(rf"({_NUMBER})\s*([^\W\d_]+)\.?(?:\s*,)?\s*(?:and\s+(?=[0-9]))?", re.IGNORECASE)
_ISO = re.compile(
    rf"P(?=.)((?:{_NUMBER}W)?(?:{_NUMBER}D)?)"
    rf"(?:T(?=.)((?:{_NUMBER}H)?(?:{_NUMBER}M)?(?:{_NUMBER}S)?))?"
)


def seconds(value: Duration, name: str = "duration") -> float:
    """Return `value` in seconds.

    Raises `InvalidArgument`, naming `name`, if it is no clear duration.
    """
    amount: float
    if type(value) is float or type(value) is int:
        amount = value
    elif isinstance(value, timedelta):
        amount = value.total_seconds()
    elif isinstance(value, str):
        try:
            amount = _parse(value)
        except ValueError as problem:
            _refuse(name, value, str(problem))
    elif isinstance(value, Real | Decimal) and not isinstance(value, bool):
        amount = float(value)
    else:
        _refuse(name, value, f"is not a duration: {_FORMS}")
    if 0 <= amount <= MAX_SECONDS:
        return amount + 0.0
    if amount < 0:
        _refuse(name, value, "is negative: give zero or more")
    if amount > MAX_SECONDS:
        _refuse(name, value, "is over the limit of 100 years")
    _refuse(name, value, f"is not a number: {_FORMS}")


def describe(seconds: float) -> str:
    """Return a short form for people, in at most two units: "2d 3h", "1.5s", "250ms"."""
    if seconds < 0:
        return f"-{describe(-seconds)}"
    if seconds == 0 or not seconds < float("inf"):
        return f"{seconds:g}s"
    if seconds < 0.9995:
        return f"{round(float(f'{seconds * 1000:.3g}'), 3):g}ms"
    if seconds < 59.95:
        return f"{seconds:.3g}s"
    for small, per_large, form in ((1, 60, "ms"), (60, 60, "hm"), (3600, 24, "dh")):
        large, rest = divmod(round(seconds / small), per_large)
        if large < (60 if small == 1 else 24) or form == "dh":
            break
    return f"{large}{form[0]} {rest}{form[1]}" if rest else f"{large}{form[0]}"


@lru_cache(maxsize=512)
def _parse(text: str) -> float:
    if len(text) > _MAX_TEXT:
        raise ValueError(f"is longer than {_MAX_TEXT} characters: {_FORMS}")
    text = text.strip().removeprefix("+")
    if text.startswith(("-", "\N{MINUS SIGN}")):
        raise ValueError("is negative: give zero or more")
    if _BARE.fullmatch(text):
        return float(text)
    if ":" in text:
        raise ValueError('is ambiguous: name the units, as in "1h 30m" or "1m 30s"')
    if re.search(r"[0-9],[0-9]", text):
        raise ValueError('is ambiguous: write the number without a comma, as in "1500" or "1.5"')
    if iso := _ISO.fullmatch(text.upper()):
        return _sum_terms((iso[1] + (iso[2] or "")).lower())
    if re.match(rf"P{_NUMBER}[YM]", text.upper()):
        raise ValueError(_CALENDAR)
    if re.fullmatch(rf"{_NUMBER}\s*M", text):
        raise ValueError('is ambiguous, as "M" may be minutes or months: write "min" or "days"')
    return _sum_terms(text.lower())


def _sum_terms(text: str) -> float:
    amounts: dict[Decimal, Decimal] = {}
    position = 0
    while term := _TERM.match(text, position):
        if term[2] in _CALENDAR_UNITS:
            raise ValueError(_CALENDAR)
        unit = _UNITS.get(term[2])
        if unit is None:
            raise ValueError(f"has the unknown unit {term[2]!r}: use ms, s, m, h, d or w")
        if unit in amounts:
            raise ValueError("is ambiguous: give each unit once")
        if text[term.end(2) : term.end(2) + 1] == "." and text[term.end(2) + 1 :][:1].isdigit():
            raise ValueError('is ambiguous: write a fraction with its zero, as in "1m 0.5s"')
        amounts[unit] = Decimal(term[1])
        position = term.end()
    if amounts and _BARE.fullmatch(text, position):
        raise ValueError("is ambiguous: give the last number a unit")
    if not amounts or position < len(text):
        raise ValueError(f"is not a duration: {_FORMS}")
    # Summed as decimals, so that "1.1h" is 3960 exactly.
    return float(sum(unit * amount for unit, amount in amounts.items()))


def _refuse(name: str, value: object, problem: str) -> NoReturn:
    shown = "(a huge number)" if isinstance(value, int) and abs(value) > 1e40 else repr(value)
    if len(shown) > 60:
        shown = shown[:57] + "..."
    raise InvalidArgument(f"{name} {shown} {problem}") from None


def optional_seconds(value: Duration | None, name: str) -> float | None:
    """Parse a duration that may be left out."""
    return None if value is None else seconds(value, name)
