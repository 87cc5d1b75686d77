"""Keeps what a model is asked beside its step, so that the console can show the conversation."""

import re
from collections.abc import Awaitable, Callable
from typing import Any

from pydantic_core import to_json

from retoma._authoring.integration import Described

# A file inside a message: a data URL, or the field that has its bytes. The console shows none.
# As alternatives of one pattern, these would take six times as long to search for.
_FILES = [re.compile(rb"(%s)[\w+/=-]{1024,}" % start) for start in (b";base64,", b'data":"')]


def with_prompt(
    attempt: Callable[[], Awaitable[Any]], prompt: Callable[[], tuple[object, object]]
) -> Callable[[], Awaitable[Any]]:
    """Return a model step's closure with its input. `prompt` gives instructions and messages."""

    def texts() -> dict[str, bytes]:
        try:
            instructions, messages = map(_written, prompt())
        except ValueError:  # as for a lone surrogate, which is the request's own business
            return {}
        return {"instructions": instructions, "messages": messages}

    return Described(attempt, input=texts)


def _written(value: object) -> bytes:
    text = to_json(value, bytes_mode="base64", inf_nan_mode="strings", serialize_unknown=True)
    for file in _FILES:
        text = file.sub(rb"\1(left out)", text)
    return text
