"""Compares a value with what decoding its JSON gave back, more closely than `==` does."""

import dataclasses
import sys
from collections import defaultdict, deque
from collections.abc import Iterable
from datetime import datetime, time, timezone
from decimal import Decimal
from enum import Enum, Flag
from functools import cached_property, lru_cache
from math import copysign, isfinite
from typing import Any
from zoneinfo import ZoneInfo

from pydantic import BaseModel, Secret, SecretBytes, SecretStr
from pydantic_core import TzInfo

from retoma._payloads.roundtrip import (
    ANNOTATE,
    ATOMS,
    MAX_DEPTH,
    NOT_FINITE,
    TOO_DEEP,
    Flaw,
    member_key,
    parts_of,
    type_name,
)
from retoma._payloads.traits import FACTORIES, FROM_DICT, FROM_LIST, Traits, converted, with_zone
from retoma._payloads.unvalidated import is_provider_class, origin_of

_CONTAINERS = frozenset({*FROM_LIST.values(), *FROM_DICT.values()})
_TEXT = {str}


class Comparison:
    """Walks a value and its decoded copy together, and raises `Flaw` where they plainly differ.

    A finer difference becomes one of the `traits`, or the `loss` if no trait can make up for it.
    Release 0.1.0 overlooked both, so a loss is the caller's to raise.
    """

    __slots__ = ("_is_result", "_seen", "has_set", "loss", "traits")

    def __init__(self, sent: Any, back: Any, *, is_result: bool = False) -> None:
        self.has_set = False
        self.loss: Flaw | None = None
        self._is_result = is_result
        self._seen: set[int] = set()
        self.traits = self._any(sent, back, 0)

    def _any(self, sent: Any, back: Any, depth: int) -> Traits:
        kind = type(sent)
        if kind is not type(back) and not _interchangeable(sent, back):
            if self._is_result and kind in _CONTAINERS:
                back = converted(back, kind.__name__)
                if type(back) is kind:
                    return {"as": kind.__name__, **self._any(sent, back, depth)}
            raise Flaw(
                f"is of type {type_name(sent)} and would come back as {type_name(back)}: {ANNOTATE}"
            )
        if isinstance(sent, dict):
            return self._mapping(sent, back, depth)
        if isinstance(sent, list | tuple | deque):
            return self._sequence(sent, back, depth)
        if isinstance(sent, BaseModel):
            return self._model(sent, back, depth)
        if isinstance(sent, set | frozenset):
            return self._set(sent, back, depth)
        if dataclasses.is_dataclass(kind):
            twins = dict(parts_of(back))
            found = self._parts(parts_of(sent), twins, depth)
            found |= self._attributes(sent, back, twins, depth)
            return {"in": found} if found else {}
        _require_equal(sent, back)
        return self._leaf(sent, back, depth)

    def _parts(self, pairs: Iterable[tuple[Any, Any]], back: Any, depth: int) -> dict[Any, Traits]:
        if depth >= MAX_DEPTH:
            raise Flaw(TOO_DEEP)
        found = {}
        for key, item in pairs:
            twin = back[key]
            if type(item) in ATOMS and type(twin) is type(item) and item == twin:
                continue
            earlier = self.loss
            try:
                if traits := self._any(item, twin, depth + 1):
                    found[key] = traits
            except Flaw as flaw:
                raise flaw.within(key) from None
            if self.loss is not earlier and self.loss is not None:
                self.loss.within(key)
        return found

    def _lose(self, problem: str, *path: object) -> None:
        self.loss = self.loss or Flaw(problem, path)

    def _mapping(self, sent: dict[Any, Any], back: dict[Any, Any], depth: int) -> Traits:
        kinds = set(map(type, sent))
        if sent.keys() != back.keys() or kinds != set(map(type, back)):
            raise _key_flaw(sent, back)
        found = self._parts(sent.items(), back, depth)
        traits: Traits = {}
        keys = list(sent)
        if kinds <= _TEXT:
            if found:
                traits["in"] = found
            if keys != list(back):
                traits["order"] = keys
        else:
            places = {key: (index, key) for index, key in enumerate(back)}
            order, twins = zip(*map(places.__getitem__, keys), strict=True)
            if found:
                traits["at"] = {str(n): found[key] for n, key in enumerate(keys) if key in found}
            if in_keys := self._finely(enumerate(keys), twins, depth):
                traits["keys"] = {str(index): part for index, part in in_keys.items()}
            if order != tuple(range(len(order))):
                traits["order"] = order
        if type(sent) is not dict:
            self._require_plain_attributes(sent, back, depth)
        factory = sent.default_factory if isinstance(sent, defaultdict) else None
        if factory != getattr(back, "default_factory", None) and isinstance(sent, defaultdict):
            traits |= container_traits(sent)
            if "factory" not in traits:
                self._lose(
                    "has a default_factory that cannot be stored: use a built-in type such as "
                    "list or int, or pass a plain dict"
                )
        return traits

    def _sequence(self, sent: Any, back: Any, depth: int) -> Traits:
        if len(sent) != len(back):
            raise Flaw("would come back with another length: check its validators")
        is_deque = isinstance(sent, deque)
        found = self._parts(enumerate(sent), list(back) if is_deque else back, depth)
        traits: Traits = {"at": {str(n): part for n, part in found.items()}} if found else {}
        if type(sent) is not list:
            self._require_plain_attributes(sent, back, depth)
            if is_deque and sent.maxlen != back.maxlen:
                traits["maxlen"] = sent.maxlen
            elif not is_deque:
                traits |= container_traits(sent)
        return traits

    def _set(self, sent: Any, back: Any, depth: int) -> Traits:
        if sent != back:
            raise Flaw(f"has members that would come back changed: {ANNOTATE}")
        self.has_set = True
        twins = {member: member for member in back}
        found = {}
        for member in sent:
            if traits := self._any(member, twins[member], depth + 1):
                found[member_key(twins[member])] = traits
        return {"members": dict(sorted(found.items()))} if found else {}

    def _model(self, sent: BaseModel, back: BaseModel, depth: int) -> Traits:
        private, extra = sent.__pydantic_private__, sent.__pydantic_extra__
        if private != back.__pydantic_private__:
            raise Flaw("has private attributes that would be lost: make them fields")
        traits: Traits = {}
        found = {}
        if extra or back.__pydantic_extra__:
            found = self._any(extra, back.__pydantic_extra__, depth).get("in", {})
        declared, fields = type(sent).__pydantic_fields__, sent.__dict__
        if len(fields) != len(back.__dict__):  # cached properties live there too
            fields = {name: fields[name] for name in declared if name in fields}
        found |= self._parts(fields.items(), back.__dict__, depth)
        if private:
            found |= self._finely(private.items(), back.__pydantic_private__, depth)
        if len(fields) != len(sent.__dict__):
            if not is_provider_class(type(sent)):
                found |= self._attributes(sent, back, declared, depth)
            elif headers := _headers(sent):
                traits["headers"] = headers
        if found:
            traits["in"] = found
        given = sent.__pydantic_fields_set__
        # All of them, and not only those that differ: a run may fill the text's gaps later.
        if unset := [name for name in (*declared, *(extra or ())) if name not in given]:
            traits["unset"] = unset
        if missing := given - back.__pydantic_fields_set__:
            traits["set"] = sorted(missing)
        return traits

    def _leaf(self, sent: Any, back: Any, depth: int) -> Traits:
        kind = type(sent)
        if kind is float:
            return {"number": repr(sent)} if copysign(1, sent) != copysign(1, back) else {}
        if kind is Decimal or kind is complex:
            return {"number": str(sent)} if str(sent) != str(back) else {}
        if isinstance(sent, datetime | time):
            return self._time(sent, back)
        if isinstance(sent, Enum) and sent.name and _is_numbered(type(sent)):
            return {"member": sent.name}
        package = kind.__module__.partition(".")[0]
        if sent is not back and package not in sys.stdlib_module_names and package != "pydantic":
            self._require_plain_attributes(sent, back, depth)  # its `==` may leave some out
        return {}

    def _time(self, sent: datetime | time, back: datetime | time) -> Traits:
        traits: Traits = {"fold": 1} if sent.fold else {}
        zone = sent.tzinfo
        if zone is None or type(zone) is TzInfo:
            return traits
        key = zone.key if isinstance(zone, ZoneInfo) else getattr(zone, "zone", None)  # or pytz's
        if isinstance(key, str):
            try:
                if isinstance(with_zone(back, {**traits, "zone": key}).tzinfo, ZoneInfo):
                    return {**traits, "zone": key}
            except (LookupError, ValueError):
                pass
        if (offset := sent.utcoffset()) is None or not (
            self._is_result or zone.utcoffset(None) is not None
        ):
            self._lose("has a time zone that cannot be stored: use ZoneInfo or datetime.timezone")
            return traits
        name = sent.tzname()
        return {**traits, "fixed": "" if name == timezone(offset).tzname(None) else name}

    def _attributes(self, sent: Any, back: Any, fields: Any, depth: int) -> dict[str, Traits]:
        """Compare the attributes that are not fields, which only the class's own code can make."""
        pairs, twins = [], _state(back)
        for name, item in _state(sent).items():
            is_cache = isinstance(getattr(type(sent), name, None), cached_property)
            if name in fields or is_cache or str(name).startswith("__"):
                continue
            if self._is_result and name in twins and str(name).startswith("_"):
                continue  # the class's own business, such as a memo, and not worth a paid result
            if name in twins:
                pairs.append((name, item))
            else:
                self._lose("is not a field, and would be lost: declare it as one", name)
        return self._finely(pairs, twins, depth)

    def _require_plain_attributes(self, sent: Any, back: Any, depth: int) -> None:
        for name in self._attributes(sent, back, (), depth):
            self._lose("would come back changed: use a model or a dataclass", name)

    def _finely(self, pairs: Iterable[tuple[Any, Any]], back: Any, depth: int) -> dict[Any, Traits]:
        """Compare parts at which release 0.1.0 did not look closely, so that a flaw is a loss."""
        found: dict[Any, Traits] = {}
        has_set = self.has_set
        for key, item in pairs:
            twin = back[key]
            if item is twin or id(item) in self._seen:
                continue
            kind: Any = type(item)
            if kind not in ATOMS and not isinstance(item, tuple | float | Decimal | datetime):
                self._seen.add(id(item))  # it may lead back to its owner
            try:
                if kind.__eq__ is object.__eq__ and kind is type(twin) and depth < MAX_DEPTH:
                    self._require_plain_attributes(item, twin, depth + 1)  # such as a lock
                else:
                    found |= self._parts([(key, item)], back, depth)
            except Flaw as flaw:
                self.loss = self.loss or flaw
            except Exception:  # `==` is the user's code, and need not give a bool
                self._lose("is not a field, and cannot be compared: leave it out", key)
        self.has_set = has_set
        return found


def container_traits(value: Any) -> Traits:
    """Return a named tuple's fields, a deque's bound or a defaultdict's storable factory."""
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return {"fields": value._fields}
    if isinstance(value, deque) and value.maxlen is not None:
        return {"maxlen": value.maxlen}
    if isinstance(value, defaultdict):
        for name, factory in FACTORIES.items():
            if factory is value.default_factory:
                return {"factory": name}
    return {}


@lru_cache(maxsize=1024)
def _is_numbered(kind: type[Enum]) -> bool:
    """Return whether an enum's values may come from the order of its members, as with `auto()`."""
    values = [member.value for member in kind]
    if kind.__module__.partition(".")[0] in sys.stdlib_module_names:
        return False
    if any(type(value) is not int for value in values):
        return False
    return issubclass(kind, Flag) or values == list(range(values[0], values[0] + len(values)))


def _state(value: Any) -> dict[str, Any]:
    """Return an object's attributes, from its `__dict__` and its slots."""
    state = dict(getattr(value, "__dict__", ()))
    for base in type(value).__mro__:
        slots = vars(base).get("__slots__", ())
        for name in [slots] if isinstance(slots, str) else slots:
            if hasattr(value, name):
                state[name] = getattr(value, name)
    return state


def _headers(reply: BaseModel) -> dict[str, str | None]:
    return {
        name: item
        for name, item in reply.__dict__.items()
        if name.startswith("_") and not name.startswith("__") and isinstance(item, str | None)
    }


def _interchangeable(sent: Any, back: Any) -> bool:
    """An int stands for a float, as in Python's typing, and `Box(...)` for `Box[int](...)`."""
    if type(sent) is int:
        return type(back) is float
    return (
        isinstance(sent, BaseModel)
        and isinstance(back, BaseModel)
        and origin_of(type(sent)) is origin_of(type(back))
    )


def _key_flaw(sent: dict[Any, Any], back: dict[Any, Any]) -> Flaw:
    kept = {(type(key), key) for key in back}
    for key in sent:
        if (type(key), key) not in kept:
            if type(key) is str and len(back) < len(sent):
                return Flaw("would be lost: declare it in the annotated type", [key])
            return Flaw(f"has a key of type {type_name(key)} that would change: {ANNOTATE}")
    return Flaw("would come back with more keys: give them all")


def _require_equal(sent: Any, back: Any) -> None:
    if isinstance(sent, float) and not isfinite(sent):
        raise Flaw(NOT_FINITE)
    if isinstance(sent, datetime | time) and sent.utcoffset() is not None:
        # In the repeated hour of a clock change, == denies that two zones can ever agree.
        wall_clocks = sent.replace(tzinfo=None), back.replace(tzinfo=None)
        if sent.utcoffset() == back.utcoffset() and wall_clocks[0] == wall_clocks[1]:
            return
    elif sent == back:
        return
    if isinstance(sent, Secret | SecretStr | SecretBytes):
        raise Flaw(
            "is a secret, which would be stored as asterisks: "
            "pass its name, and look it up inside the activity"
        )
    raise Flaw(
        "would come back with another value: check that the annotation can hold it, "
        "and that no validator, serializer or exclude=True alters it"
    )
