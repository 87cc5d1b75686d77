"""Adding the user's line to the refusal of a value."""

import inspect
from typing import TYPE_CHECKING, Any

from retoma._shared.errors import InvalidPayload

if TYPE_CHECKING:
    from retoma._replay.instance import Instance


def last_line(stack: str) -> str:
    """Return the innermost frame of a formatted stack, as `File "...", line 1, in f`."""
    lines = [line.strip() for line in stack.splitlines() if line.lstrip().startswith("File ")]
    return lines[-1] if lines else ""


def at_call(error: InvalidPayload, instance: "Instance") -> InvalidPayload:
    """Name the line that made the call. Under `gather`, no traceback would have it."""
    return _with(error, last_line(instance.where())) if instance.semantics >= 2 else error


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
