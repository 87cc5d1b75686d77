"""Finds where two JSON texts differ."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from retoma._payloads.failures import clip

_ABSENT = object()


class Difference(NamedTuple):
    """Holds the first place at which two values differ, and what each has there."""

    path: list[str | int]
    first: Any
    second: Any

    def place(self) -> str:
        """Spell the path as in `order.items[2].id`. It quotes no value."""
        steps = (f"[{step}]" if isinstance(step, int) else f".{step[:40]}" for step in self.path)
        return clip("".join(steps).lstrip("."), 200)

    def values(self) -> str:
        shown = [
            "nothing" if value is _ABSENT else clip(to_json(value).decode(), 400)
            for value in (self.first, self.second)
        ]
        return f"It was {shown[0]}, and then {shown[1]}."


def difference(first: Any, second: Any, *, shared_only: bool = False) -> Difference | None:
    """Compare two parsed documents. With `shared_only`, a key that one lacks does not count."""
    if isinstance(first, list) and isinstance(second, list):
        first, second, shared_only_here = dict(enumerate(first)), dict(enumerate(second)), False
    elif isinstance(first, dict) and isinstance(second, dict):
        shared_only_here = shared_only
    else:
        return None if first == second else Difference([], first, second)
    for key in first | second:
        if shared_only_here and (key not in first or key not in second):
            continue
        parts = first.get(key, _ABSENT), second.get(key, _ABSENT)
        if (found := difference(*parts, shared_only=shared_only)) is not None:
            found.path.insert(0, key)
            return found
    return None


def as_document(names: Sequence[str], texts: Sequence[bytes]) -> bytes:
    """Write a call's arguments as one JSON object."""
    members = (to_json(name) + b":" + text for name, text in zip(names, texts, strict=True))
    return b"{" + b",".join(members) + b"}"


def between(first: str | bytes, second: bytes) -> Difference | None:
    try:
        return difference(from_json(first), from_json(second))
    except ValueError:
        return None
