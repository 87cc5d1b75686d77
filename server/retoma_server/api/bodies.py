"""Checks a payload's JSON text: its syntax, its depth and its fit to a schema."""

import re
from array import array
from itertools import accumulate
from typing import Any

from msgspec import Raw
from msgspec.json import decode as scan
from pydantic_core import from_json

from retoma._shared.errors import InvalidPayload
from retoma_server.api.schemas import fits
from retoma_server.parsing import is_dense

_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"')
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NO_BRACKET = bytes(set(range(256)) - set(b"[{]}"))


def check_body(body: bytes, schema: str, what: str, depth: int | None) -> None:
    """Raise `InvalidPayload` unless the text is JSON that is no deeper than `depth`, and fits."""
    value: Any = None
    try:
        if not schema and is_dense(body):
            scan(body, type=Raw)  # which makes no values
        else:
            value = from_json(body, allow_inf_nan=False)
    except (ValueError, RecursionError) as error:
        if "recursion" in str(error):
            raise _too_deep(what, depth) from None
        raise InvalidPayload(
            f'{what} is not JSON ({error}): text needs its quotes, as in "hello"'
        ) from None
    if depth is not None and not isinstance(value, str) and _is_deeper(body, depth):
        raise _too_deep(what, depth)
    fits(value, schema, what)


def _is_deeper(body: bytes, depth: int) -> bool:
    if body.count(b"[") + body.count(b"{") <= depth:
        return False
    steps = array("b", _STRING.sub(b"", body).translate(_STEPS, _NO_BRACKET))
    return max(accumulate(steps), default=0) > depth


def _too_deep(what: str, depth: int | None) -> InvalidPayload:
    return InvalidPayload(f"{what} is nested deeper than the limit of {depth} levels: flatten it")
