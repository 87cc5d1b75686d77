"""Describes an exception as JSON and rebuilds it, so that an agent can catch it by its class.

Pydantic AI's own codec knows neither groups, nor its other errors, nor an application's subclasses.
Nothing here is pickled: no constructor runs, and a field holds plain data or one of a few types.
"""

import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, datetime, timedelta
from decimal import Decimal
from functools import cache
from importlib import import_module
from typing import Any
from uuid import UUID

from pydantic import TypeAdapter
from pydantic_ai import messages
from pydantic_ai.usage import RequestUsage, RunUsage
from pydantic_core import to_jsonable_python

from retoma._authoring.integration import WorkflowFault, clip

# A failure's details hold 256,000 bytes, which a chain of fallbacks shares.
_LARGEST = 60_000
# Texts are cut to the first of these lengths with which the description fits.
_TEXT_LENGTHS = (sys.maxsize, 8_000, 1_000, 100)
# What Pydantic AI attaches to an error on its way. What cannot be stored of that is left out.
_ATTACHED = "_pydantic_ai_"
_TYPES: dict[str, type] = {
    kind.__name__: kind
    for kind in (
        *(Decimal, UUID, date, datetime, timedelta, RequestUsage, RunUsage),
        *(messages.ModelRequest, messages.ModelResponse, messages.ModelRequestAttempt),
        *(messages.ToolReturnPart, messages.RetryFeedbackPart),
    )
}


def describe(error: BaseException) -> str | None:
    """Return JSON from which `rebuild` makes an equal error, or None if there can be none."""
    with suppress(Exception, WorkflowFault):
        described = _error_data(error)
        rebuilt = _error_from(described)
        if type(rebuilt) is not type(error) or str(rebuilt) != str(error):
            return None
        for longest in _TEXT_LENGTHS:
            if len(text := json.dumps(_shortened(described, longest))) <= _LARGEST:
                return text
    return None


def rebuild(described: str) -> Exception:
    """Make the error that was described. Raises `WorkflowFault` if its class no longer exists."""
    return _error_from(json.loads(described))


def from_pydantic_ai(kind: type) -> bool:
    """Return whether Pydantic AI itself defines the class."""
    return kind.__module__.partition(".")[0] == "pydantic_ai"


@cache
def adapter_for(kind: type) -> TypeAdapter[Any]:
    """Return the adapter of a type, which is slow to build."""
    return TypeAdapter(kind)


def _error_data(error: BaseException) -> dict[str, Any]:
    kind, fields = type(error), {}
    for name, value in vars(error).items():
        if name == "headers" and isinstance(value, dict):
            value = {key: each for key, each in value.items() if key != "set-cookie"}
        try:
            fields[name] = _data(value)
        except TypeError:
            if name.startswith(_ATTACHED):
                continue
            if not from_pydantic_ai(kind):
                raise
            # Such as a body that is one of the provider's own objects.
            fields[name] = _data(to_jsonable_python(value, fallback=str, bytes_mode="base64"))
    args = (error.message, [*error.exceptions]) if isinstance(error, ExceptionGroup) else error.args
    return {
        "module": kind.__module__,
        "class": kind.__qualname__,
        "bases": _bases(kind),
        "args": _data(args),
        "fields": fields,
    }


def _error_from(data: dict[str, Any]) -> Exception:
    kind, args = _find(data["module"], data["class"], data["bases"]), _value(data["args"])
    error = kind.__new__(kind, *args)
    error.args = args
    vars(error).update({name: _value(each) for name, each in data["fields"].items()})
    return error


def _data(value: Any) -> Any:
    """Turn a value into JSON data, in which each object is one tag with its content."""
    if value is None or isinstance(value, bool) or type(value) in (str, int, float):
        return value
    kind: Any = type(value)
    if kind is list:
        return [_data(each) for each in value]
    if kind is tuple:
        return {"tuple": _data(list(value))}
    if kind is dict:
        return {"dict": [[_data(key), _data(each)] for key, each in value.items()]}
    if isinstance(value, Exception):
        return {"error": _error_data(value)}
    if kind in _TYPES.values():
        return {kind.__name__: adapter_for(kind).dump_python(value, mode="json")}
    raise TypeError(f"a {kind.__name__} cannot be stored")


def _value(data: Any) -> Any:
    if isinstance(data, list):
        return [_value(each) for each in data]
    if not isinstance(data, dict):
        return data
    [(tag, content)] = data.items()
    if tag == "tuple":
        return tuple(_value(content))
    if tag == "dict":
        return dict(_value(content))
    if tag == "error":
        return _error_from(content)
    return adapter_for(_TYPES[tag]).validate_python(content)


def _shortened(data: Any, longest: int) -> Any:
    if isinstance(data, dict):
        return {key: _shortened(each, longest) for key, each in data.items()}
    if isinstance(data, list):
        return [_shortened(each, longest) for each in data]
    return clip(data, longest) if isinstance(data, str) and len(data) > longest else data


def _bases(kind: type) -> list[str]:
    return [base.__name__ for base in kind.__bases__]


def _find(module: str, name: str, bases: list[str]) -> type[Exception]:
    """Find a class by its name. One that has moved is found if no other has that name."""
    if module not in sys.modules:
        with suppress(ImportError):
            import_module(module)  # the step may have run in a process that had imported more
    named = list(dict.fromkeys(kind for kind in _kinds(Exception) if kind.__qualname__ == name))
    found = [kind for kind in named if kind.__module__ == module]
    if not found and len(named) != 1:
        raise WorkflowFault(
            f"An agent's step raised {module}.{name}, and this code has no such class. Keep the "
            "class until the runs that have seen it have ended."
        )
    # An HTTP error has the name of its category, and only their bases tell the two apart.
    return ([kind for kind in found if _bases(kind) == bases] or found or named)[-1]


def _kinds(base: type[Exception]) -> Iterator[type[Exception]]:
    for kind in base.__subclasses__():
        yield kind
        yield from _kinds(kind)
