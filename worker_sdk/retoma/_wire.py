"""Between encoded values and the protocol's messages."""

import json
from collections.abc import Iterable
from typing import Any

from retoma._payloads import Codec, codec_for
from retoma.v1.history_pb2 import Arguments, Payload


def payload_of(data: bytes) -> Payload:
    return Payload(json=data)  # type: ignore[arg-type]


def body_of(payload: Payload) -> bytes:
    """As JSON text. Opaque bytes read as a parameter of type `bytes` does."""
    if not (text := payload.json) and payload.HasField("data"):
        return codec_for(bytes).encode(payload.data, "an opaque payload")
    return text.encode()


def pack(arguments: Iterable[bytes]) -> bytes:
    packed = Arguments()
    for data in arguments:
        packed.values.add().json = data  # type: ignore[assignment]
    return packed.SerializeToString()


def unpack(packed: bytes) -> list[bytes]:
    return [body_of(payload) for payload in Arguments.FromString(packed).values[:]]


def schema_text(schema: Codec | dict[str, Any]) -> str:
    found = schema.schema() if isinstance(schema, Codec) else schema
    return json.dumps(found, separators=(",", ":")) if found else ""
