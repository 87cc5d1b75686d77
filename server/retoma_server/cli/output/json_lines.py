"""Prints JSON exactly, and in a form that is safe for a terminal."""

import codecs
import json
import re
import sys
from base64 import b64encode
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime

from retoma._payloads import wire
from retoma.v1.history_pb2 import Payload
from retoma_server.cli.output.terminal import UNSAFE

_NOT_ASCII = re.compile(r"[^\x20-\x7e]")
_SPACES = str.maketrans("\t\r\n", "   ")


def print_json(value: object) -> None:
    """Print a value on one line. A `Payload` appears as stored, so no number is rounded."""
    is_utf8 = codecs.lookup(sys.stdout.encoding).name == "utf-8"
    # These characters can be only within strings, where an escape means the same.
    unprintable = UNSAFE if is_utf8 else _NOT_ASCII
    print(unprintable.sub(_escape, _dump(value)), flush=True)


def timestamp(seconds: float) -> str | None:
    if not seconds:
        return None
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"


def _escape(found: re.Match[str]) -> str:
    return "\\u007f" if found[0] == "\x7f" else json.dumps(found[0])[1:-1]


def _dump(value: object) -> str:
    if isinstance(value, Payload):
        if wire.is_opaque(value):
            return _dump(
                {"data": b64encode(wire.bytes_of(value)).decode(), "encoding": value.encoding}
            )
        return wire.text_of(value).translate(_SPACES) or "null"
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{_dump(key)}:{_dump(item)}" for key, item in value.items()) + "}"
    if isinstance(value, Iterable) and not isinstance(value, str):
        return "[" + ",".join(map(_dump, value)) + "]"
    return json.dumps(value, ensure_ascii=False)
