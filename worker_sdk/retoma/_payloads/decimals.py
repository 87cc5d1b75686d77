"""Finds a JSON number that lost digits on its way into a `Decimal`.

Pydantic reads a number with a fraction as a float first. Only one in quotes stays exact.
"""

import json
import re
from decimal import Decimal
from typing import Any

from retoma._payloads.roundtrip import replaced

# A float holds any 15 digits.
_LONG = re.compile(rb"[0-9][0-9.]{16}")


def overlong_numbers(data: bytes) -> dict[Decimal, str]:
    """Return the numbers in a JSON text that a float cannot hold, by what they are rounded to."""
    found: dict[Decimal, str] = {}

    def note(text: str) -> None:
        if (rounded := Decimal(repr(float(text)))) != Decimal(text):
            found[rounded] = text

    if _LONG.search(data):
        json.loads(data, parse_float=note)
    return found


def rounded_decimal(data: bytes, value: Any) -> str:
    """Return a number of the text that is a rounded `Decimal` in its decoded value, if any is."""
    if not (overlong := overlong_numbers(data)):
        return ""
    lost = []

    def note(part: Any) -> Any:
        if isinstance(part, Decimal) and part in overlong:
            lost.append(overlong[part])
        return part

    replaced(value, note)
    return lost[0][:60] if lost else ""
