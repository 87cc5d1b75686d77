"""Walks over values, to find what would not survive being stored as JSON."""

import copy
import dataclasses
from collections import deque
from collections.abc import Iterable, Iterator
from datetime import datetime, time
from math import isfinite
from typing import Any

from pydantic import BaseModel, Secret, SecretBytes, SecretStr
from pydantic_core import to_json

MAX_DEPTH = 100
TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep, or contains itself: flatten it"
NOT_FINITE = "is NaN or infinite, which JSON cannot hold: use None or text"
_ANNOTATE = "annotate it with its exact type, or convert it first"
_ATOMS = frozenset({str, int, bool, type(None)})


class Flaw(Exception):
    """What is wrong with part of a value. It names types and fields, and never quotes values."""

    def __init__(self, problem: str, path: Iterable[object] = ()) -> None:
        self.problem = problem
        self.path = deque(path)

    def within(self, key: object) -> "Flaw":
        self.path.appendleft(key)
        return self

    def explain(self, what: str) -> str:
        steps = "".join(
            f".{key[:40]}" if isinstance(key, str) and key.isidentifier() else f"[{key!r:.40}]"
            for key in self.path
        ).lstrip(".")
        if len(steps) > 120:
            steps = f"{steps[:60]}...{steps[-57:]}"
        return f"{what}, at {steps}, {self.problem}" if steps else f"{what} {self.problem}"


def type_name(value: object) -> str:
    return "None" if value is None else type(value).__name__


def require_native(value: Any, depth: int = 0) -> None:
    """Raise `Flaw` unless JSON gives `value` back unchanged with no type to go by."""
    kind = type(value)
    if kind is dict or kind is list:
        if depth >= MAX_DEPTH:
            raise Flaw(TOO_DEEP)
        for key, item in value.items() if kind is dict else enumerate(value):
            if kind is dict and type(key) is not str:
                raise Flaw(f"has keys of type {type_name(key)}, which become text: {_ANNOTATE}")
            if type(item) not in _ATOMS:
                try:
                    require_native(item, depth + 1)
                except Flaw as flaw:
                    raise flaw.within(key) from None
    elif kind is float:
        if not isfinite(value):
            raise Flaw(NOT_FINITE)
    elif kind not in _ATOMS:
        raise Flaw(f"is of type {kind.__name__}, which plain JSON cannot give back: {_ANNOTATE}")


def require_storable(value: Any, depth: int = 0) -> None:
    """Raise `Flaw` at the first part that JSON cannot hold under any annotation."""
    if isinstance(value, float) and not isfinite(value):
        raise Flaw(NOT_FINITE)
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise Flaw(
                f"has a lone surrogate at index {error.start}, which UTF-8 cannot hold: "
                "clean it with .encode(errors='replace').decode()"
            ) from None
    for key, item in _parts(value):
        if depth >= MAX_DEPTH:
            raise Flaw(TOO_DEEP)
        try:
            require_storable(key)
            require_storable(item, depth + 1)
        except Flaw as flaw:
            raise flaw.within(key) from None


def require_same(sent: Any, back: Any, depth: int = 0) -> bool:
    """Raise `Flaw` unless the two agree in value and type throughout. True if they hold a set."""
    kind = type(sent)
    if kind is not type(back) and not _interchangeable(sent, back):
        raise Flaw(
            f"is of type {type_name(sent)} and would come back as {type_name(back)}: {_ANNOTATE}"
        )
    has_set = False
    pairs: Iterable[tuple[Any, Any]]
    if isinstance(sent, dict):
        if sent.keys() != back.keys() or set(map(type, sent)) != set(map(type, back)):
            raise _key_flaw(sent, back)
        pairs = sent.items()
    elif isinstance(sent, list | tuple | deque):
        if len(sent) != len(back):
            raise Flaw("would come back with another length: check its validators")
        pairs = enumerate(sent)
    elif isinstance(sent, BaseModel):
        if sent.__pydantic_private__ != back.__pydantic_private__:
            raise Flaw("has private attributes that would be lost: make them fields")
        if sent.__pydantic_extra__ or back.__pydantic_extra__:
            has_set = require_same(sent.__pydantic_extra__, back.__pydantic_extra__, depth)
        fields = sent.__dict__
        back = back.__dict__
        if len(fields) != len(back):  # cached properties live there too
            fields = {name: fields[name] for name in kind.model_fields if name in fields}
        pairs = fields.items()
    elif isinstance(sent, set | frozenset):
        if sent != back:
            raise Flaw(f"has members that would come back changed: {_ANNOTATE}")
        twins = {member: member for member in back}
        for member in sent:
            require_same(member, twins[member], depth + 1)
        return True
    elif dataclasses.is_dataclass(kind):
        pairs, back = _parts(sent), dict(_parts(back))
    else:
        _require_equal(sent, back)
        return False
    if depth >= MAX_DEPTH:
        raise Flaw(TOO_DEEP)
    for key, item in pairs:
        twin = back[key]
        if type(item) in _ATOMS and type(twin) is type(item) and item == twin:
            continue
        try:
            has_set |= require_same(item, twin, depth + 1)
        except Flaw as flaw:
            raise flaw.within(key) from None
    return has_set


def _interchangeable(sent: Any, back: Any) -> bool:
    """An int stands for a float, as in Python's typing, and `Box(...)` for `Box[int](...)`."""
    if type(sent) is int:
        return type(back) is float
    return (
        isinstance(sent, BaseModel)
        and isinstance(back, BaseModel)
        and (sent.__pydantic_generic_metadata__["origin"] or type(sent))
        is (back.__pydantic_generic_metadata__["origin"] or type(back))
    )


def _key_flaw(sent: dict[Any, Any], back: dict[Any, Any]) -> Flaw:
    kept = {(type(key), key) for key in back}
    for key in sent:
        if (type(key), key) not in kept:
            if type(key) is str and len(back) < len(sent):
                return Flaw("would be lost: declare it in the annotated type", [key])
            return Flaw(f"has a key of type {type_name(key)} that would change: {_ANNOTATE}")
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


def _parts(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, list | tuple | deque | set | frozenset):
        return enumerate(value)
    if isinstance(value, BaseModel):
        return BaseModel.__iter__(value)
    if dataclasses.is_dataclass(type(value)):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return ()


def _sort_key(member: Any) -> bytes:
    return to_json(member, fallback=repr, bytes_mode="base64")


class _SortedSet(set[Any]):
    def __iter__(self) -> Iterator[Any]:
        return iter(sorted(super().__iter__(), key=_sort_key))


class _SortedFrozenSet(frozenset[Any]):
    def __iter__(self) -> Iterator[Any]:
        return iter(sorted(super().__iter__(), key=_sort_key))


def with_sorted_sets(value: Any) -> Any:
    """A copy whose sets iterate in an order that does not depend on the process's hash seed."""
    if type(value) in _ATOMS:
        return value
    if isinstance(value, set | frozenset):
        ordered = _SortedSet if isinstance(value, set) else _SortedFrozenSet
        return ordered(map(with_sorted_sets, value))
    if isinstance(value, tuple):
        return tuple.__new__(type(value), map(with_sorted_sets, value))
    parts = [(key, with_sorted_sets(item)) for key, item in _parts(value)]
    if not parts:
        return value
    clone = copy.copy(value)
    for key, item in parts:
        if isinstance(clone, dict | list | deque):
            clone[key] = item
        elif not isinstance(clone, BaseModel):
            object.__setattr__(clone, key, item)
        elif key in clone.__dict__:
            clone.__dict__[key] = item
        elif clone.__pydantic_extra__:
            clone.__pydantic_extra__[key] = item
    return clone
