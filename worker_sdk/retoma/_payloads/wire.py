"""This is the only module that builds a `Payload` message, or reads the body of one.

A payload's body is JSON text or, from a caller without the SDK, opaque bytes. Whatever changes how
a body travels, such as compression, belongs here. A test keeps other modules from touching bodies.
"""

import json
from collections.abc import Iterable
from typing import Any

from retoma._payloads.codec import Codec, codec_for
from retoma._payloads.encoded import Encoded
from retoma.v1.history_pb2 import Arguments, Payload


def of_text(text: str, encoding: str = "") -> Payload:
    """Build a payload from JSON text."""
    return Payload(json=text, encoding=encoding)


def of_bytes(data: bytes, encoding: str = "") -> Payload:
    """Build an opaque payload."""
    return Payload(data=data, encoding=encoding)


def is_opaque(payload: Payload) -> bool:
    return payload.HasField("data")


def text_of(payload: Payload) -> str:
    """Return a payload's JSON text, which is empty if the payload is opaque or unset."""
    return payload.json


def bytes_of(payload: Payload) -> bytes:
    """Return an opaque payload's bytes, which are empty if the payload is JSON."""
    return payload.data


def raw_body(payload: Payload) -> bytes:
    """Return a payload's body as it counts towards size limits."""
    return payload.data or payload.json.encode()


def with_body_of(source: Payload, stamps: Payload | None = None) -> Payload:
    """Build a payload from the body of one, and all else of another."""
    if is_opaque(source):
        payload = of_bytes(source.data, source.encoding)
    else:
        payload = of_text(source.json, source.encoding)
    if stamps is not None:
        payload.MergeFrom(stamps)
    return payload


def without_body(payload: Payload) -> Payload:
    """Copy what has been noted about a payload, for `with_body_of` to put together again."""
    return Payload(name=payload.name, checked=payload.checked, traits=payload.traits)


def set_text(payload: Payload, text: str) -> None:
    payload.json = text


def write(payload: Payload, data: bytes) -> None:
    """Fill in a payload from an encoded value."""
    payload.json = data  # type: ignore[assignment]
    if type(data) is Encoded:
        payload.traits, payload.name, payload.checked = data.traits, data.name, data.checked
        if data.by_keyword:
            payload.by_keyword = True


def payload_of(data: bytes) -> Payload:
    write(payload := Payload(), data)
    return payload


def body_of(payload: Payload) -> bytes:
    """Return a payload's JSON text. Opaque bytes read as a parameter of type `bytes` does."""
    if not (text := payload.json) and payload.HasField("data"):
        data = codec_for(bytes).encode(payload.data, "an opaque payload")
    else:
        data = text.encode()
    if not (payload.name or payload.traits or payload.checked):
        return data
    encoded = Encoded(data)
    encoded.traits, encoded.name, encoded.checked = payload.traits, payload.name, payload.checked
    encoded.by_keyword = payload.by_keyword
    return encoded


def pack(arguments: Iterable[bytes], origin: str = "") -> bytes:
    packed = Arguments()
    packed.origin = origin
    for data in arguments:
        write(packed.values.add(), data)
    return packed.SerializeToString()


def unpack(packed: bytes) -> tuple[list[bytes], str]:
    """Return the arguments, and the origin of the function that they are meant for."""
    arguments = Arguments.FromString(packed)
    return [body_of(payload) for payload in arguments.values[:]], arguments.origin


def schema_text(schema: Codec | dict[str, Any]) -> str:
    found = schema.schema() if isinstance(schema, Codec) else schema
    return json.dumps(found, separators=(",", ":")) if found else ""
