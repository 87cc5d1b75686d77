"""Checks a payload against the schema that a worker gave for its type."""

import json
from functools import lru_cache
from itertools import islice
from typing import Any

from pydantic_core import to_json

from retoma._payloads import wire
from retoma._payloads.checking import VALIDATORS, Misfit, Problems, SchemaCheck
from retoma._payloads.decimals import overlong_numbers
from retoma._shared.errors import InvalidPayload
from retoma.v1.history_pb2 import CHECK_SCHEMA, CHECK_WHOLE_SCHEMA, Check, Payload

_MOST_PROBLEMS = 50
_REQUIRED = "Field required"


def needs_worker(schema: str) -> bool:
    """Return whether the type's own validators may refuse a value that fits the schema."""
    return bool(schema) and (f'"{VALIDATORS}"' in schema or not _check(schema).is_usable)


def in_doubt(payload: Payload, schema: str) -> bool:
    """Return whether the worker could reject this payload although it fits the schema."""
    if needs_worker(schema) or wire.is_opaque(payload):
        return True
    return '"decimal"' in schema and bool(overlong_numbers(wire.raw_body(payload)))


def stamp_for(payload: Payload, schema: str) -> "Check.ValueType":
    """Say how much it proves that the payload fits this schema."""
    is_whole = _check(schema).has_rules and not in_doubt(payload, schema)
    return CHECK_WHOLE_SCHEMA if is_whole else CHECK_SCHEMA


def fits(value: Any, schema: str, what: str) -> None:
    """Raise `InvalidPayload`, with each failing field, if a worker is sure to refuse the value."""
    if not schema or (check := _check(schema)).shape is None:
        return
    problems = _broken_rules(check, value) if check.has_rules else _broken_shape(check, value)
    if not problems:
        return
    path, reason = problems[0]
    if reason == _REQUIRED and path:
        reason = f"{json.dumps(path[-1])} is a required field"
    where = f" at {'.'.join(path)!r:.200}" if path else ""
    more = f" (and {len(problems) - 1} more)" if len(problems) > 1 else ""
    refusal = InvalidPayload(f"{what} does not fit its type{where}: {reason}{more}")
    refusal._problems = problems
    raise refusal


def _broken_rules(check: SchemaCheck, value: Any) -> Problems:
    try:
        check.apply_rules(to_json(value))
    except Misfit as misfit:
        return misfit.problems()
    except (ArithmeticError, TypeError, ValueError) as error:  # such as a decimal that overflows
        return (((), f"Input cannot be read ({type(error).__name__})"),)
    return ()


def _broken_shape(check: SchemaCheck, value: Any) -> Problems:
    """Check against a plain JSON Schema, which is all that a 0.1.0 worker gives."""
    try:
        if check.shape.is_valid(value):
            return ()
        errors = list(islice(check.shape.iter_errors(value), _MOST_PROBLEMS))
    except ValueError:
        return ()  # such as an integer too long for the validator: the worker decides
    problems = []
    for error in errors:
        path = tuple(str(step)[:200] for step in error.instance_path)
        reason = error.message if len(error.message) <= 300 else f"...{error.message[-200:]}"
        if error.schema_path[-1:] == ["required"]:
            path, reason = (*path, str(error.kind.property)), _REQUIRED
        problems.append((path, reason))
    return tuple(problems)


@lru_cache(maxsize=2048)
def _check(schema: str) -> SchemaCheck:
    try:
        return SchemaCheck(json.loads(schema))
    except (ValueError, RecursionError):
        return SchemaCheck(None)  # it checks nothing, and the worker's own validation still applies
