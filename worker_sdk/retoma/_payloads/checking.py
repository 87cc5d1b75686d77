"""Checks JSON against a type, by the one procedure that both a worker and a server follow.

A value fits if pydantic accepts it in strict mode. It also fits if the JSON Schema accepts it and
pydantic does in lax mode, since strict mode refuses some of what the schema invites: 5.0 for an
int, or a date in text that has passed through a `before` validator.
"""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NoReturn

from pydantic_core import CoreConfig, ErrorDetails, ValidationError

from retoma._payloads.portable import validator_of

# The keys that Retoma adds at the root of a JSON Schema.
RULES = "x-retoma-rules"
VALIDATORS = "x-retoma-validators"

CORE_CONFIG = CoreConfig(ser_json_bytes="base64", val_json_bytes="base64")
# The rules of the commonest schemas go without saying.
IMPLIED_RULES = {
    "integer": {"type": "int"},
    "number": {"type": "float"},
    "string": {"type": "str"},
    "boolean": {"type": "bool"},
    "null": {"type": "none"},
}

Path = tuple[str, ...]
Problems = tuple[tuple[Path, str], ...]

_MOST_PROBLEMS = 50
_MOST_ERRORS = 20_000
_LARGE_BYTES = 64 * 1024


class Misfit(Exception):
    """Some JSON does not fit a type. This holds pydantic's account of why."""

    def __init__(self, data: bytes, strict: ValidationError, lax: ValidationError | None) -> None:
        self._data, self._strict, self._lax = data, strict, lax
        self.count = (lax or strict).error_count()

    @cached_property
    def errors(self) -> list[ErrorDetails]:
        """Return what has to be corrected. It is empty if there is too much to list."""
        strict = _listed(self._strict)
        if self._lax is None:
            return [error for error in strict if not _is_whole_number(error)] or strict
        # Strict mode names the format that it expects, where lax mode has tried several.
        clearer = {error["loc"]: error for error in strict if error["type"].endswith("_parsing")}
        return [
            clearer.get(error["loc"], error) if error["type"].endswith("_parsing") else error
            for error in _listed(self._lax)
        ]

    def problems(self) -> Problems:
        """Return each failing part's path, as the sender spelled it, and a plain reason."""
        document = None
        with suppress(ValueError, RecursionError):
            document = json.loads(self._data)
        reasons: dict[Path, list[str]] = {}
        for error in self.errors[: 10 * _MOST_PROBLEMS]:
            known = reasons.setdefault(_path(document, error), [])
            reason = error["msg"].removeprefix("Value error, ").removeprefix("Assertion failed, ")
            if reason[:200] not in known:
                known.append(reason[:200])
        # Each member of a union gives a reason of its own.
        found = [(path, "; or: ".join(known[:3])) for path, known in reasons.items()]
        return tuple(found[:_MOST_PROBLEMS]) or (((), f"{self.count:,} parts are invalid"),)


class SchemaCheck:
    """Checks values against a JSON Schema, and against the rules that it carries."""

    def __init__(self, schema: Any) -> None:
        self._rules = None
        if isinstance(schema, dict):
            self._rules = schema.get(RULES)
            if len(schema) == 1 and isinstance(schema.get("type"), str):
                self._rules = IMPLIED_RULES.get(schema["type"])
            schema = {key: part for key, part in schema.items() if key != RULES}
        self._schema = schema

    @cached_property
    def shape(self) -> Any:
        """Return the JSON Schema's validator, or None if the schema cannot be used."""
        import jsonschema_rs  # few workers ever need it

        try:
            return jsonschema_rs.validator_for(self._schema, retriever=never_fetch)
        except Exception:
            return None

    @cached_property
    def has_rules(self) -> bool:
        """Return whether the schema has usable rules.

        One from 0.1.0 has none, and this pydantic may not know newer ones.
        """
        if self._rules is None:
            return False
        try:
            return self._validate is not None
        except Exception:
            return False

    @property
    def is_usable(self) -> bool:
        """Return whether all that the schema says can be checked here."""
        return self.shape is not None and (self._rules is None or self.has_rules)

    @cached_property
    def _validate(self) -> Callable[..., Any]:
        return validator_of(self._rules or {}, CORE_CONFIG).validate_json

    @cached_property
    def _validate_large(self) -> Callable[..., Any]:
        return validator_of(self._rules or {}, CORE_CONFIG, fail_fast=True).validate_json

    def invites(self, data: bytes) -> bool:
        """Return whether the JSON Schema alone, without the rules, accepts this text."""
        try:
            return self.shape is not None and self.shape.is_valid(json.loads(data))
        except (ValueError, RecursionError):
            return False

    def apply_rules(self, data: bytes) -> None:
        """Raise `Misfit` unless the text fits. Call it only if `has_rules`."""
        # A million bad items would otherwise make a million errors.
        read(self._validate if len(data) < _LARGE_BYTES else self._validate_large, self, data)

    def accepts(self, data: bytes) -> bool:
        """Return whether a server that knows this schema would let the text through."""
        if self.shape is None:
            return True
        if not self.has_rules:
            return self.invites(data)
        try:
            self.apply_rules(data)
        except (Misfit, ArithmeticError, TypeError, ValueError):
            return False
        return True


def read(validate: Callable[..., Any], check: SchemaCheck, data: bytes) -> Any:
    """Return the value that `validate` makes of the text, or raise `Misfit`."""
    try:
        return validate(data, strict=True, by_alias=True, by_name=True)
    except ValidationError as error:
        strict = error
    return read_laxly(validate, check, data, strict)


def read_laxly(
    validate: Callable[..., Any], check: SchemaCheck, data: bytes, strict: ValidationError
) -> Any:
    """Give text that strict mode has refused its second chance."""
    unreadable = strict.error_count() == 1 and strict.errors()[0]["type"] == "json_invalid"
    if unreadable or not check.invites(data):
        raise Misfit(data, strict, None)
    try:
        return validate(data, by_alias=True, by_name=True)
    except ValidationError as error:
        raise Misfit(data, strict, error) from None


def never_fetch(uri: str) -> NoReturn:
    raise ValueError(f"a schema may not refer to {uri}")


def _listed(error: ValidationError) -> list[ErrorDetails]:
    if error.error_count() > _MOST_ERRORS:
        return []
    return error.errors(include_url=False, include_context=False)


def _is_whole_number(error: ErrorDetails) -> bool:
    given = error["input"]
    return error["type"] == "int_type" and type(given) is float and given.is_integer()


def _path(document: Any, error: ErrorDetails) -> Path:
    """Return pydantic's location without the labels that it adds for the members of unions."""
    location, absent = error["loc"], error["type"].startswith("missing")
    steps, last = (location[:-1], location[-1:]) if absent else (location, ())
    found = _route(document, steps, error["input"], [200])
    if found is None:  # a validator has changed the input, or the fault is in a key
        found = []
        for step in steps:
            if _has(document, step):
                found.append(step)
                document = document[step]
    return tuple(str(step)[:200] for step in (*found, *last))


def _route(node: Any, steps: Sequence[Any], target: Any, tries: list[int]) -> list[Any] | None:
    """Return those of the steps that lead to `target`. A label can look like a field's name."""
    if not steps:
        tries[0] -= 1
        return [] if type(node) is type(target) and node == target else None
    if _has(node, steps[0]):
        rest = _route(node[steps[0]], steps[1:], target, tries)
        if rest is not None:
            return [steps[0], *rest]
    return _route(node, steps[1:], target, tries) if tries[0] > 0 else None


def _has(node: Any, step: Any) -> bool:
    if isinstance(node, list):
        return isinstance(step, int) and 0 <= step < len(node)
    return isinstance(node, dict) and step in node
