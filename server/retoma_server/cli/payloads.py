"""JSON on the command line: read from arguments, files and pipes, and printed exactly."""

import codecs
import json
import os
import re
import sys
from base64 import b64encode
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path

from pydantic_core import from_json

from retoma._payloads import wire
from retoma._payloads.codec import MAX_PAYLOAD_BYTES
from retoma._shared.errors import InvalidArgument, InvalidPayload, PayloadTooLarge
from retoma.v1.history_pb2 import Payload
from retoma_server.cli.output.terminal import UNSAFE

_NOT_ASCII = re.compile(r"[^\x20-\x7e]")
_SPACES = str.maketrans("\t\r\n", "   ")


def read_payloads(words: Sequence[str], what: str) -> list[Payload]:
    if list(words).count("-") > 1:
        raise InvalidArgument("standard input holds one value: give `-` once, and @FILE for others")
    return [read_payload(word, f"{what} {place}") for place, word in enumerate(words, 1)]


def read_payload(word: str, what: str) -> Payload:
    """`word` is JSON, `@FILE`, or `-` for standard input. The text is passed on as it is."""
    if re.match(r"-[^0-9]", word):
        raise InvalidArgument(f"there is no flag {word:.100}: see --help")
    inline = word != "-" and not word.startswith("@")
    if inline:
        data = os.fsencode(word)
    else:
        what += " (standard input)" if word == "-" else f" ({word[1:]})"
        data = _read(word, what)
    text = _decode(data, what).strip(" \t\r\n\x1a")  # Windows's `copy` ends a file with Ctrl-Z
    if not text:
        raise InvalidPayload(f'{what} is empty: give a JSON value, such as null or ""')
    try:
        from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise InvalidPayload(f"{what} is not JSON ({error}){_remedy(text, inline)}") from None
    return wire.of_text(text)


def _read(word: str, what: str) -> bytes:
    most = 2 * MAX_PAYLOAD_BYTES + 2  # in UTF-16
    try:
        if word == "-":
            data = sys.stdin.buffer.read(most + 1)
        else:
            with open(os.path.expanduser(word[1:]), "rb") as file:
                data = file.read(most + 1)
    except OSError as error:
        raise InvalidArgument(f"{what} cannot be read: {error.strerror}") from None
    if len(data) > most:
        raise PayloadTooLarge(
            f"{what} is over the limit of {MAX_PAYLOAD_BYTES:,} bytes: store it elsewhere and "
            "pass a reference"
        )
    return data


def _decode(data: bytes, what: str) -> str:
    try:
        return data.decode(json.detect_encoding(data)).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        raise InvalidPayload(
            f"{what} is neither UTF-8 nor UTF-16 (at byte {error.start:,}): save it as UTF-8"
        ) from None


def _remedy(text: str, inline: bool) -> str:
    if inline and os.path.isfile(text):
        return f": to read that file, write @{Path(text)}"
    if re.search(r"(^|[{\[,:])\s*[\u201c\u201d\u2018']", text[:10_000]):
        return ': JSON has only straight double quotes, as in {"name": "value"}'
    if inline and not text.startswith(("{", "[", '"')):
        return """: text needs its quotes, as in '"hello"'"""
    if inline and '"' not in text:
        return """: the shell may have eaten its quotes, so write '{"name": "value"}' or @FILE"""
    return ""


def print_json(value: object) -> None:
    """One line. A `Payload` appears as it was stored, so that no number is rounded."""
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
