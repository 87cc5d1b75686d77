"""Restores a value's traits: what its JSON text does not say, such as which fields were unset.

They are a tree of JSON objects that follows the value. These keys lead to a value's parts:

- `in`: by the name of a field, or by a key that is text;
- `at`: by position, and `keys` for the keys of a dict at those positions;
- `members`: by `member_key`.

These say something about the part itself:

- `unset` and `set`: the fields that are outside and inside a model's `model_fields_set`;
- `headers`: what a provider's SDK noted on a reply, such as `_request_id`;
- `order`: a dict's keys in order, or their positions if they are not all text;
- `maxlen` of a deque, `factory` of a defaultdict, and `as` for a container's class;
- `zone`, `fixed` and `fold`: a time's IANA zone, the name of its fixed offset, and its fold;
- `number`: the exact spelling of a number that equals the decoded one;
- `fields` of a named tuple, and `member` of an enum that is numbered in order: the names that a
  place or a number stood for. A reader whose type has moved them cannot read the value.

Histories hold traits, so the meaning of a key never changes. Any caller can send them, so none may
change what validation has seen. One that does not suit the reader's type is ignored.
"""

import copy
import dataclasses
from collections import Counter, OrderedDict, defaultdict, deque
from datetime import datetime, time, timezone
from decimal import Decimal
from enum import Enum
from typing import Any
from zoneinfo import ZoneInfo

from pydantic import AliasChoices, BaseModel

from retoma._payloads.roundtrip import member_key
from retoma._payloads.unvalidated import is_provider_class

Traits = dict[str, Any]

# What a list or a dict of a result may be turned back into.
FROM_LIST = {kind.__name__: kind for kind in (tuple, deque, set, frozenset)}
FROM_DICT = {kind.__name__: kind for kind in (OrderedDict, Counter, defaultdict)}
FACTORIES: dict[str, Any] = {
    **{kind.__name__: kind for kind in (list, dict, int, float, bool, str, bytes, Decimal)},
    **FROM_LIST,
    **FROM_DICT,
    "None": None,
}


class Moved(Exception):
    """A place or a number in the text means something else to the reader's type."""


def restore(value: Any, traits: Traits, *, is_result: bool) -> Any:
    """Give a freshly decoded value its traits, in place where that is possible."""
    if is_result and "as" in traits:
        value = converted(value, traits["as"])
    if "fields" in traits or "member" in traits:
        _require_same_meaning(value, traits)
    if isinstance(value, BaseModel):
        return _model(value, traits, is_result)
    if isinstance(value, dict):
        return _mapping(value, traits, is_result)
    if isinstance(value, list | tuple | deque):
        return _sequence(value, traits, is_result)
    if isinstance(value, set | frozenset):
        if not (members := traits.get("members")):
            return value
        return type(value)(
            restore(each, members.get(member_key(each), {}), is_result=is_result) for each in value
        )
    if isinstance(value, datetime | time):
        return with_zone(value, traits)
    if type(value) in (float, complex, Decimal) and "number" in traits:
        exact = type(value)(traits["number"])
        return exact if exact == value else value
    if dataclasses.is_dataclass(kind := type(value)):
        # A frozen object may be shared, as a field's default is.
        value = copy.copy(value) if kind.__dataclass_params__.frozen else value  # type: ignore[attr-defined]
        names = {field.name for field in dataclasses.fields(kind)}
        for name, part in traits.get("in", {}).items():
            if name in names or name in getattr(value, "__dict__", ()):
                item = restore(getattr(value, name), part, is_result=is_result)
                object.__setattr__(value, name, item)
    return value


def _require_same_meaning(value: Any, traits: Traits) -> None:
    kind = type(value)
    if isinstance(value, Enum):
        name = traits.get("member", value.name)
        if name != value.name and type(value).__members__.get(name) is not value:
            raise Moved(f"a member of {kind.__name__} has another number or name than it had")
    elif isinstance(value, tuple):
        fields = getattr(kind, "_fields", ())
        for index, name in enumerate(traits.get("fields", ())):
            if name in fields and fields.index(name) != index:
                raise Moved(f"field {name!r} of {kind.__name__} is in another place than it was")


def converted(value: Any, name: str) -> Any:
    """Turn a plain list or dict into the container of that name."""
    if type(value) is list and name in FROM_LIST:
        return FROM_LIST[name](value)
    if type(value) is dict and name in FROM_DICT:
        kind: Any = FROM_DICT[name]
        return kind(None, value) if kind is defaultdict else kind(value)
    return value


def with_zone(value: datetime | time, traits: Traits) -> datetime | time:
    offset = value.utcoffset()
    if traits.get("fold"):
        value = value.replace(fold=1)
    if "fixed" in traits and offset is not None:
        name = traits["fixed"]
        return value.replace(tzinfo=timezone(offset, name) if name else timezone(offset))
    if "zone" in traits:
        try:
            zoned = value.replace(tzinfo=ZoneInfo(traits["zone"]))
        except KeyError:
            raise LookupError(
                f"this machine does not know the time zone {traits['zone']!r:.60}; install tzdata"
            ) from None
        # If the zone's rules have been changed since, the instant matters more than the zone.
        if zoned.utcoffset() == offset:
            return zoned
    return value


def _model(model: BaseModel, traits: Traits, is_result: bool) -> BaseModel:
    if model.model_config.get("frozen"):
        model = copy.copy(model)
    given = model.__pydantic_fields_set__
    given.difference_update(_field_name(model, name) for name in traits.get("unset", ()))
    given.update(name for name in traits.get("set", ()) if name in type(model).model_fields)
    for name, part in traits.get("in", {}).items():
        name = _field_name(model, name)
        for holder in model.__dict__, model.__pydantic_extra__, model.__pydantic_private__:
            if holder and name in holder:
                holder[name] = restore(holder[name], part, is_result=is_result)
                break
    if "headers" in traits and is_provider_class(type(model)):
        for name, text in traits["headers"].items():
            if name.startswith("_") and not hasattr(type(model), name):
                model.__dict__[name] = text
    return model


def _field_name(model: BaseModel, name: str) -> str:
    """Find a field that has been renamed since, and has kept its old name as an alias."""
    if name in model.__dict__:
        return name
    for present, field in type(model).model_fields.items():
        alias = field.validation_alias
        if name in (alias.choices if isinstance(alias, AliasChoices) else [alias]):
            return present
    return name


def _mapping(mapping: dict[Any, Any], traits: Traits, is_result: bool) -> dict[Any, Any]:
    if isinstance(mapping, defaultdict) and "factory" in traits:
        mapping.default_factory = FACTORIES[traits["factory"]]
    if "order" in traits:
        keys = list(mapping)
        for key in traits["order"]:
            if type(key) is int and key < len(keys):
                mapping[keys[key]] = mapping.pop(keys[key])
            elif type(key) is str and key in mapping:
                mapping[key] = mapping.pop(key)
    for key, part in traits.get("in", {}).items():
        if key in mapping:
            mapping[key] = restore(mapping[key], part, is_result=is_result)
    if "at" in traits or "keys" in traits:
        items = list(mapping.items())
        mapping.clear()
        for index, (key, item) in enumerate(items):
            if part := traits.get("keys", {}).get(str(index)):
                key = restore(key, part, is_result=is_result)
            if part := traits.get("at", {}).get(str(index)):
                item = restore(item, part, is_result=is_result)
            mapping[key] = item
    return mapping


def _sequence(sequence: Any, traits: Traits, is_result: bool) -> Any:
    items = sequence if isinstance(sequence, list) else list(sequence)
    for place, part in traits.get("at", {}).items():
        if (index := int(place)) < len(items):
            items[index] = restore(items[index], part, is_result=is_result)
    if isinstance(sequence, tuple):
        return tuple.__new__(type(sequence), items)
    if isinstance(sequence, deque):
        maxlen = traits.get("maxlen", sequence.maxlen)
        return type(sequence)(items, None if maxlen is None else max(maxlen, len(items)))
    return sequence
