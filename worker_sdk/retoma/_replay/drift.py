"""Detects drift, which is when new code decodes the same JSON to another value.

Such code reads the text without an error. A renamed field with a default loses what was sent, and a
new validator may change it. A field that is only added, or only removed, is no drift.
"""

from collections.abc import Iterator
from typing import Any

from pydantic_core import from_json

from retoma._payloads.codec import Codec
from retoma._payloads.roundtrip import with_sorted_sets
from retoma._replay.filling import dump
from retoma._shared.errors import InvalidPayload


def spelling(codec: Codec, value: Any, text: bytes) -> bytes | None:
    """Return the value's own JSON if that lacks or changes any of the `text` that it came from."""
    whole = dump(codec, value)
    if whole is None or whole == text or _holds(from_json(whole), from_json(text)):
        return None
    return dump(codec, with_sorted_sets(value))


def require_same(
    codec: Codec, value: Any, before: bytes, what: str, *, only_renames: bool = False
) -> None:
    """Raise `InvalidPayload` unless the value is what the JSON in `before` says that it was."""
    if (now := spelling(codec, value, before)) is None:
        return
    for path, successor in _drifts(from_json(before), from_json(now), ()):
        where = f"{'.'.join(map(str, path)):.200}" or "its root"
        if successor is not None:
            raise InvalidPayload(
                f"{what} would lose its field {where}, which seems renamed to {successor:.200}. "
                "Keep the old field, or make its name a validation alias of the new one"
            )
        if not only_renames:
            raise InvalidPayload(f"{what} would have another value at {where} than it had")


def _holds(whole: Any, part: Any) -> bool:
    """Return whether one JSON value has all of another, and at most more keys."""
    if isinstance(whole, dict) and isinstance(part, dict):
        return all(key in whole and _holds(whole[key], item) for key, item in part.items())
    if isinstance(whole, list) and isinstance(part, list):
        return len(whole) == len(part) and all(map(_holds, whole, part))
    return bool(whole == part)


def _drifts(old: Any, new: Any, path: tuple[Any, ...]) -> Iterator[tuple[Any, str | None]]:
    """Yield the path of each part that changed, with the field that seems to replace it, if any."""
    if old == new:
        return
    if isinstance(old, dict) and isinstance(new, dict):
        added = {key: item for key, item in new.items() if key not in old}
        for key, item in old.items():
            if key in new:
                yield from _drifts(item, new[key], (*path, key))
            elif item is not None and item not in added.values():
                alike = (name for name, it in added.items() if _may_replace(it, item))
                if (successor := next(alike, None)) is not None:
                    yield (*path, key), successor
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, item in enumerate(old):
            yield from _drifts(item, new[index], (*path, index))
    else:
        yield path, None


def _may_replace(new: Any, old: Any) -> bool:
    return new is None or type(new) is type(old) or {type(new), type(old)} == {int, float}
