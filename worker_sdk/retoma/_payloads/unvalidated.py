"""Rebuilds without validation the parts of a value that were made without it.

The Anthropic and OpenAI SDKs build their replies from whatever the provider sent, and take those
objects back wherever their annotations ask for a dict. So a reply need not fit its own type, nor
the annotation that it travels under. Such a part is written as the JSON that the provider sent,
and listed in the traits with its path and class. A reader swaps it for a placeholder, validates
all the rest, and has the SDK build the part again.
"""

import importlib
import re
import typing
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache, partial
from secrets import token_hex
from typing import Any

from pydantic import BaseModel
from pydantic_core import SchemaValidator, from_json, to_json, to_jsonable_python
from pydantic_core import core_schema as cs

from retoma._payloads.annotations import map_schemas
from retoma._payloads.checking import CORE_CONFIG
from retoma._payloads.roundtrip import replaced

# A payload can name a class only in these modules.
_PROVIDER_MODULE = re.compile(r"(anthropic|openai)\.types(\.\w+)+")
# It is never stored, so no text of a user's can be taken for it.
_PLACEHOLDER = token_hex(12)

# A part's path in the JSON, and its class. No class stands for text that a `Literal` does not list.
Place = tuple[list[str | int], str]


def origin_of(kind: type[BaseModel]) -> type[BaseModel]:
    """Return `Box` for `Box[int]`, and any other model's class as it is."""
    return kind.__pydantic_generic_metadata__["origin"] or kind


def is_provider_class(kind: type) -> bool:
    return issubclass(kind, BaseModel) and _is_from_provider(origin_of(kind))


def _is_from_provider(kind: Any) -> bool:
    return _PROVIDER_MODULE.fullmatch(getattr(kind, "__module__", "")) is not None


def write(value: Any, dump: Callable[[Any], bytes], *, literals: bool) -> tuple[bytes, list[Place]]:
    """Return a value's JSON and the places of its unvalidated parts, of which there may be none.

    With `literals`, these include text in a model's field that its `Literal` does not list.
    """
    parts: dict[str, tuple[Any, str]] = {}

    def hold(document: Any, name: str) -> str:
        parts[placeholder := f"{_PLACEHOLDER}{len(parts)}"] = document, name
        return placeholder

    def swap(part: Any) -> Any:
        if not isinstance(part, BaseModel):
            return part
        if is_provider_class(type(part)):
            kind = origin_of(type(part))
            return hold(_as_received(part), f"{kind.__module__}:{kind.__name__}")
        if not literals or not (names := _unlisted(part)):
            return part
        clone = part.model_copy()
        for name, item in part.__dict__.items():
            clone.__dict__[name] = hold(item, "") if name in names else replaced(item, swap)
        return clone

    held = replaced(value, swap)
    if not parts:
        return b"", []
    places: list[Place] = []

    def fill(node: Any, path: list[str | int]) -> Any:
        if type(node) is str and node in parts:
            places.append((path, parts[node][1]))
            return parts[node][0]
        if type(node) is dict:
            return {key: fill(item, [*path, key]) for key, item in node.items()}
        if type(node) is list:
            return [fill(item, [*path, index]) for index, item in enumerate(node)]
        return node

    return to_json(fill(from_json(dump(held)), [])), places


def _as_received(part: Any) -> Any:
    if isinstance(part, BaseModel):
        given = part.model_fields_set
        fields = {
            field.alias or name: part.__dict__[name]
            for name, field in type(part).model_fields.items()
            if name in given
        }
        return _as_received(fields | (part.model_extra or {}))
    if type(part) is dict:
        return {key: _as_received(item) for key, item in part.items()}
    if type(part) is list:
        return [*map(_as_received, part)]
    return to_jsonable_python(part)


def _unlisted(model: BaseModel) -> list[str]:
    names = []
    for name, field in type(model).model_fields.items():
        options = [field.annotation, *typing.get_args(field.annotation)]
        literals = [each for each in options if typing.get_origin(each) is typing.Literal]
        listed = [text for each in literals for text in typing.get_args(each) if type(text) is str]
        is_text = type(item := model.__dict__.get(name)) is str
        if is_text and listed and item not in listed and str not in options:
            names.append(name)
    return names


@dataclass
class _Held:
    """Holds the parts of one payload that its placeholders stand for."""

    parts: dict[str, tuple[Any, str]]
    is_result: bool
    # Whether a provider's object may stand where the annotation says only `Any` or `dict`.
    anywhere: bool


class Reader:
    """Validates JSON as a core schema does, except for the parts at given places."""

    def __init__(self, core: Any) -> None:
        schema = map_schemas(core, _with_placeholder)
        try:
            # Pydantic would otherwise take each model's own validator, which knows no placeholder.
            self._validator = SchemaValidator(schema, CORE_CONFIG, _use_prebuilt=False)
        except TypeError:  # an older pydantic, where such a part inside a model is refused
            self._validator = SchemaValidator(schema, CORE_CONFIG)

    def read(self, data: bytes, places: list[Place], *, is_result: bool, anywhere: bool) -> Any:
        """Return the value. Raises `ValueError` if this type has no room for those parts."""
        root = [from_json(data)]
        held = _Held({}, is_result, anywhere)
        for path, name in places:
            *steps, last = 0, *path
            holder: Any = root
            for step in steps:
                holder = holder[step]
            held.parts[placeholder := f"{_PLACEHOLDER}{len(held.parts)}"] = holder[last], name
            holder[last] = placeholder
        validate = partial(self._validator.validate_json, by_alias=True, by_name=True)
        text, failure = to_json(root[0]), ValueError("a part has no place in this type")
        for strict in True, None:
            built: set[str] = set()
            token = _reading.set((held, built))
            try:
                value = validate(text, strict=strict)
            except ValueError:
                continue
            finally:
                _reading.reset(token)
            if len(built) == len(held.parts):  # or a `str` has taken a placeholder for itself
                return value
        raise failure


_reading: ContextVar[tuple[_Held, set[str]]] = ContextVar("reading")


def _with_placeholder(node: dict[str, Any]) -> Any:
    """Let a schema accept a placeholder too, if an unvalidated part can stand for it."""
    kind, ref = node["type"], node.get("ref")
    inner: Any = {key: item for key, item in node.items() if key != "ref"}
    if kind == "any":
        return cs.no_info_after_validator_function(_build_within, inner, ref=ref)
    is_plain_dict = kind == "dict" and _is_any(node.get("values_schema"))
    if kind == "tagged-union":
        choices = list(node["choices"].values())
    elif is_plain_dict or kind == "literal" or _is_from_provider(node.get("cls")):
        choices = [cs.no_info_after_validator_function(partial(_build, node), cs.any_schema())]
    else:
        return node
    placeholder = cs.str_schema(
        pattern=f"^{_PLACEHOLDER}", strict=True, to_upper=False, min_length=0, max_length=64
    )
    built = cs.chain_schema([placeholder, cs.union_schema(choices, mode="left_to_right")])
    return cs.union_schema([built, inner], mode="left_to_right", ref=ref)


def _is_any(node: Any) -> bool:
    return node is None or node.get("function", {}).get("function") is _build_within


def _build(node: dict[str, Any], placeholder: str) -> Any:
    held, built = _reading.get()
    document, name = held.parts[placeholder]
    expected = node.get("cls")
    if not name:
        fits = held.is_result and node["type"] == "literal" and type(document) is str
    elif node["type"] == "model":
        fits = issubclass(_provider_class(name), origin_of(node["cls"]))
    elif expected is not None:
        fits = node["type"] == "typed-dict" and name.startswith(expected.__module__.split(".")[0])
    else:
        fits = held.anywhere and node["type"] != "literal"
    if not fits:
        raise ValueError("it cannot stand here")
    built.add(placeholder)
    if not name:
        return document
    kind = _provider_class(name)
    if node["type"] == "model" and origin_of(node["cls"]) is kind:
        kind = node["cls"]  # with its type parameters
    return kind.model_construct(**document)


def _build_within(value: Any) -> Any:
    if type(value) is dict:
        return {key: _build_within(item) for key, item in value.items()}
    if type(value) is list:
        return [*map(_build_within, value)]
    if type(value) is str and value.startswith(_PLACEHOLDER):
        return _build({"type": "any"}, value)
    return value


@lru_cache(maxsize=1024)
def _provider_class(name: str) -> type[BaseModel]:
    module, _, title = name.partition(":")
    kind = None
    if _PROVIDER_MODULE.fullmatch(module):
        with suppress(ImportError):
            kind = getattr(importlib.import_module(module), title, None)
    if not isinstance(kind, type) or not is_provider_class(kind):
        raise LookupError(f"it holds a {name!r:.100}, which is not installed here")
    return kind
