"""Checking a payload against the JSON Schema that a worker gave for its type."""

import json
from functools import lru_cache
from typing import Any

import jsonschema_rs

from retoma._errors import InvalidPayload
from retoma._schemas import never_fetch

# Stands for a payload of opaque bytes, which no schema describes.
OPAQUE = object()


def needs_worker(schema: str) -> bool:
    """Whether a value that fits the schema may still be refused by the type's own validators."""
    return '"x-retoma-validators"' in schema


def fits(value: Any, schema: str, what: str) -> None:
    validator = _validator(schema) if schema and value is not OPAQUE else None
    if validator is None:
        return
    try:
        if validator.is_valid(value):
            return
        error = next(iter(validator.iter_errors(value)))
    except ValueError:
        return  # such as an integer too long for the validator: the worker decides
    where = ".".join(map(str, error.instance_path))
    problem = error.message if len(error.message) <= 300 else f"...{error.message[-200:]}"
    raise InvalidPayload(f"{what} does not fit its type{where and f' at {where!r}'}: {problem}")


@lru_cache(maxsize=2048)
def _validator(schema: str) -> Any:
    """None for a schema that cannot be used. The worker's own validators still apply."""
    try:
        return jsonschema_rs.validator_for(json.loads(schema), retriever=never_fetch)
    except Exception:
        return None
