"""Cuts and lays out JSON as text. Payloads are never rebuilt, so they stay exact."""

import json
import re
from typing import NoReturn

from pydantic_core import from_json

from retoma._shared.errors import InvalidArgument

_GAP = re.compile(r"[ \t\r\n,:]*")
# A string may be cut off by the end of the text.
_TOKEN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?|\{\s*\}|\[\s*\]|[{}\[\],:]|[^\s{}\[\],:"]+')
_DEEPEST_INDENT = 40


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON value")


_SCANNER = json.JSONDecoder(parse_int=len, parse_float=len, parse_constant=_refuse_constant)


def decode(body: bytes) -> str:
    """Decode a body that is in UTF-8, or as Windows saves files: with a BOM, or in UTF-16."""
    try:
        return body.decode(json.detect_encoding(body)).strip()
    except UnicodeDecodeError:
        raise InvalidArgument("the body is not text: send JSON in UTF-8") from None


def check(text: str, what: str) -> str:
    try:
        _SCANNER.decode(text)
    except RecursionError:
        raise InvalidArgument(f"{what} is nested too deeply: flatten it") from None
    except ValueError as error:
        raise InvalidArgument(f"{what} is not JSON ({error})") from None
    return text


def parts(container: str) -> list[str]:
    """Split a valid array into its values' texts, or an object into keys and values in turn."""
    found, at = [], 1
    while (gap := _GAP.match(container, at)) and gap.end() < len(container) - 1:
        _, at = _SCANNER.raw_decode(container, gap.end())
        found.append(container[gap.end() : at])
    return found


def embeddable(text: str) -> str:
    """Return `text` on one line if it is JSON, and else as a string, so it is safe to embed."""
    try:
        from_json(text, allow_inf_nan=False)
    except ValueError:
        return json.dumps(text)
    return text.replace("\r", "").replace("\n", "")


def indented(text: str) -> str:
    """Indent a JSON text, even one that is cut off before its end."""
    pieces, depth = [], 0

    def new_line() -> str:
        return "\n" + "  " * min(depth, _DEEPEST_INDENT)

    for token in _TOKEN.findall(text):
        if token in ("{", "["):
            depth += 1
            pieces += [token, new_line()]
        elif token in ("}", "]"):
            depth -= 1
            pieces += [new_line(), token]
        elif token == ",":
            pieces += [token, new_line()]
        else:
            pieces.append(": " if token == ":" else token)
    return "".join(pieces)
