"""Adds the user's source line to the error for a refused value."""

import inspect
from typing import Any

from retoma._replay.loop.frames import last_line
from retoma._replay.state import State
from retoma._shared.errors import InvalidPayload


def at_call(error: InvalidPayload, state: State) -> InvalidPayload:
    """Name the line that made the call. Under `gather`, no traceback would have it."""
    return _with(error, last_line(state.where())) if state.semantics >= 2 else error


def at_definition(error: InvalidPayload, fn: Any) -> InvalidPayload:
    """Name the function that returned the value, whose frame is gone by now."""
    code = getattr(inspect.unwrap(getattr(fn, "func", fn)), "__code__", None)
    if code is None:
        return error
    return _with(error, f'File "{code.co_filename}", line {code.co_firstlineno}, in {code.co_name}')


def _with(error: InvalidPayload, line: str) -> InvalidPayload:
    if line:
        error.args = (f"{error} ({line})",)
    return error
