"""Implements `match=`, which names dotted field paths and the values that they must have."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from retoma._payloads.codec import Codec, encode_loose
from retoma._shared.errors import InvalidArgument

MISSING = object()

# Takes a payload as JSON text and as its decoded value.
Matcher = Callable[[str, Any], bool]


def matcher(
    match: Mapping[str, Any] | Callable[[Any], bool] | None, codec: Codec
) -> Matcher | None:
    if match is None:
        return None
    if callable(match):
        return lambda _, value: match(value)
    wanted = as_json(match, codec)

    def fits(text: str, _: Any) -> bool:
        document = json.loads(text or "null")
        return all(same(at_path(document, path), value) for path, value in wanted.items())

    return fits


def as_json(match: Mapping[str, Any], codec: Codec) -> dict[str, Any]:
    if not isinstance(match, Mapping) or not all(isinstance(path, str) and path for path in match):
        raise InvalidArgument('match must map field paths to values, as in {"order.id": "A-1"}')
    for path in filter(codec.lacks, match):
        raise InvalidArgument(
            f"match names the field {path!r}, which the signal's type does not have: "
            "correct the path, or add the field to the type"
        )
    return dict(json.loads(encode_loose(dict(match), "match")))


def at_path(document: Any, path: str) -> Any:
    for name in path.split("."):
        if not isinstance(document, dict) or name not in document:
            return MISSING
        document = document[name]
    return document


def same(found: Any, wanted: Any) -> bool:
    """Compare two values as JSON does: 1 equals 1.0, and neither equals true."""
    return bool(found == wanted) and isinstance(found, bool) == isinstance(wanted, bool)
