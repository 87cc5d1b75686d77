"""Converts a result to its annotated type, where nothing is lost by that.

An argument of the wrong type is refused before anything has happened. A result has been paid for.
"""

import dataclasses
import enum
import sys
from collections import deque
from collections.abc import Callable, KeysView, Mapping, ValuesView
from decimal import Decimal
from typing import Any

from pydantic import BaseModel

from retoma._payloads.roundtrip import parts_of, replaced

_ORDERED = (list, tuple, deque)
_COLLECTIONS = (*_ORDERED, set, frozenset, range, KeysView, ValuesView)


def coerced(value: Any, validate: Callable[[Any], Any]) -> Any:
    """Return what pydantic's lax mode makes of the value if it is all there, or else the value."""
    value = replaced(value, _without_numpy)
    try:
        made = validate(value)
    except ValueError:
        return value
    return made if _is_lossless(value, made) else value


def _without_numpy(part: Any) -> Any:
    numpy = sys.modules.get("numpy")
    is_numpy = numpy is not None and (
        type(part) is numpy.ndarray or isinstance(part, numpy.generic)
    )
    # Booleans, integers, floats and text. A numpy date would become a bare number.
    return part.tolist() if is_numpy and part.dtype.kind in "biufU" else part


def _is_lossless(given: Any, made: Any) -> bool:
    if given is made:
        return True
    if isinstance(given, Mapping):
        if isinstance(made, BaseModel) or dataclasses.is_dataclass(made):
            fields = getattr(type(made), "__pydantic_fields__", {})
            names = {name: it.alias for name, it in fields.items() if it.alias in given}
            named = ((names.get(name, name), item) for name, item in parts_of(made))
            made = {name: item for name, item in named if name in given}
        if not isinstance(made, dict) or given.keys() != made.keys():
            return False
        keys = {key: key for key in made}
        return all(_is_lossless((key, item), (keys[key], made[key])) for key, item in given.items())
    if isinstance(given, _COLLECTIONS):
        if isinstance(made, set | frozenset):
            members = {member: member for member in made}
            made = [members.pop(member) for member in given if member in members]
        is_whole = isinstance(made, _ORDERED) and len(made) == len(list(given))
        return is_whole and all(map(_is_lossless, given, made))
    if isinstance(given, bool) or isinstance(made, bool):
        return False
    if isinstance(made, enum.Enum) and not isinstance(given, enum.Enum):
        made = made.value
    for one, other in (
        (str, str),
        (bytes | bytearray, bytes),
        (int, int | float | Decimal),
        (float, int | float),
    ):
        if isinstance(given, one) and isinstance(made, other):
            return bool(given == made)
    return type(given) is type(made) and repr(given) == repr(made) and bool(given == made)
