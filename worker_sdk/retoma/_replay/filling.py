"""Records what decoding adds to a value: the defaults of the fields that its sender left out.

A default can be made at run time, or change with a deploy. So what was filled in is kept, as a
*filling* that holds only the missing parts, and later reads take it from there.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from pydantic_core import from_json, to_json

from retoma._payloads import wire
from retoma._payloads.codec import Codec
from retoma._payloads.encoded import Encoded
from retoma._payloads.wire import body_of, payload_of
from retoma._replay.differences import difference
from retoma._shared.errors import InvalidPayload
from retoma.v1.history_pb2 import Payload

# The `encoding` of a payload that has only the missing parts. Any other has the whole value.
_PARTS = "missing-parts"


class Unrepeatable(Exception):
    """The value would be another at each read, and cannot be written down."""


def filled(sent: bytes, filling: Payload) -> bytes:
    """Return the text that was sent, completed by its filling."""
    if filling.encoding != _PARTS:
        return body_of(filling)
    text = Encoded(to_json(with_missing(from_json(sent), from_json(wire.text_of(filling)))))
    text.traits = filling.traits
    return text


def complete(
    codec: Codec, decode: Callable[[bytes], Any], value: Any, sent: bytes, read: bytes
) -> tuple[Any, Payload] | None:
    """Find what decoding `read` added to it. `read` is `sent`, with its filling if it has one.

    Returns the value as later reads will give it and its new filling, or None if nothing was added.
    """
    whole = dump(codec, value)
    if whole is None or whole == read:
        return None
    document, given = from_json(whole), from_json(read)
    if document == given:
        return None
    union = with_missing(given, document)
    if union == given and is_repeatable(codec, decode, read, whole):
        return None  # it is only spelled in another way
    exact = None
    with suppress(InvalidPayload):
        exact = codec.encode(value, "it")
    if exact is None and is_repeatable(codec, decode, read, whole):
        return None  # a filling would forget which fields were unset
    parts = wire.of_text(to_json(_without(union, from_json(sent))).decode(), encoding=_PARTS)
    parts.traits = exact.traits if isinstance(exact, Encoded) else ""
    with suppress(InvalidPayload):
        again = decode(filled(sent, parts))
        # `==` sees through a secret's asterisks, and the text sees what `==` leaves out.
        if dump(codec, again) == whole and (exact is not None or again == value):
            return again, parts
    if exact is None:
        raise Unrepeatable
    return decode(exact), payload_of(exact)


def agrees(codec: Codec, value: Any, text: bytes) -> bool:
    """Return whether a value has what the text has, in all fields that both know."""
    whole = dump(codec, value)
    return whole is not None and not difference(from_json(whole), from_json(text), shared_only=True)


@lru_cache(maxsize=4096)
def may_fill(codec: Codec) -> bool:
    """Return whether a type has a default or a validator anywhere."""
    nodes: list[Any] = [codec._core]
    for node in nodes:
        if type(node) is dict:
            kind = node.get("type")
            if isinstance(kind, str) and kind.startswith(("default", "function")):
                return True
            nodes += node.values()
        elif type(node) in (list, tuple):
            nodes += node
    return False


def dump(codec: Codec, value: Any) -> bytes | None:
    """Return all of a value as JSON, with its defaults, or None if it cannot be written."""
    try:
        return codec._dump(value, round_trip=True, warnings=False, by_alias=True)
    except Exception:  # serializers are users' code
        return None


def is_repeatable(codec: Codec, decode: Callable[[bytes], Any], read: bytes, whole: bytes) -> bool:
    try:
        return dump(codec, decode(read)) == whole
    except InvalidPayload:
        return False


def with_missing(sent: Any, more: Any) -> Any:
    """Add the keys that `sent` lacks, at any depth. What it has stays as it is."""
    if isinstance(sent, dict) and isinstance(more, dict):
        both = {key: with_missing(item, more.get(key)) for key, item in sent.items()}
        return both | {key: item for key, item in more.items() if key not in sent}
    if isinstance(sent, list) and isinstance(more, list) and len(sent) == len(more):
        return list(map(with_missing, sent, more))
    return sent


def _without(union: Any, sent: Any) -> Any:
    """Return the least that gives `union` when it is added to `sent`. None stands for nothing."""
    if union == sent:
        return None
    if isinstance(union, dict) and isinstance(sent, dict):
        return {
            key: _without(item, sent[key]) if key in sent else item
            for key, item in union.items()
            if key not in sent or item != sent[key]
        }
    if isinstance(union, list) and isinstance(sent, list):
        return list(map(_without, union, sent))
    return None
