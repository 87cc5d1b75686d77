"""Walks over values to find what would not survive being stored as JSON."""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from math import isfinite
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_json

MAX_DEPTH = 100
TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep, or contains itself: flatten it"
NOT_FINITE = "is NaN or infinite, which JSON cannot hold: use None or text"
ANNOTATE = "annotate it with its exact type, or convert it first"
ATOMS = frozenset({str, int, bool, type(None)})


class Flaw(Exception):
    """Says what is wrong with part of a value.

    It names types and fields, and never quotes values.
    """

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
                raise Flaw(f"has keys of type {type_name(key)}, which become text: {ANNOTATE}")
            if type(item) not in ATOMS:
                try:
                    require_native(item, depth + 1)
                except Flaw as flaw:
                    raise flaw.within(key) from None
    elif kind is float:
        if not isfinite(value):
            raise Flaw(NOT_FINITE)
    elif kind not in ATOMS:
        raise Flaw(f"is of type {kind.__name__}, which plain JSON cannot give back: {ANNOTATE}")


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
    for key, item in parts_of(value):
        if depth >= MAX_DEPTH:
            raise Flaw(TOO_DEEP)
        try:
            require_storable(key)
            require_storable(item, depth + 1)
        except Flaw as flaw:
            raise flaw.within(key) from None


def parts_of(value: Any) -> Iterable[tuple[Any, Any]]:
    """Return what a container, a model or a dataclass holds, by key, index or name."""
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
    """Iterates in sorted order, so that a set is written alike in every process."""

    def __iter__(self) -> Iterator[Any]:
        return iter(sorted(super().__iter__(), key=_sort_key))


class _SortedFrozenSet(frozenset[Any]):
    """Iterates in sorted order, so that a frozen set is written alike in every process."""

    def __iter__(self) -> Iterator[Any]:
        return iter(sorted(super().__iter__(), key=_sort_key))


def with_sorted_sets(value: Any) -> Any:
    """Return a copy whose sets iterate in an order that does not depend on the hash seed."""
    if type(value) in ATOMS:
        return value
    if isinstance(value, set | frozenset):
        ordered = _SortedSet if isinstance(value, set) else _SortedFrozenSet
        return ordered(map(with_sorted_sets, value))
    if isinstance(value, tuple):
        return tuple.__new__(type(value), map(with_sorted_sets, value))
    parts = [(key, with_sorted_sets(item)) for key, item in parts_of(value)]
    return _with_parts(value, parts) if parts else value


def member_key(member: Any) -> str:
    """Name a member of a set in a way that is the same in every process."""
    return _sort_key(with_sorted_sets(member)).decode()


def replaced(value: Any, swap: Callable[[Any], Any]) -> Any:
    """Return the value with each part replaced by what `swap` gives. The original is untouched."""
    if type(value) in ATOMS:
        return value
    if (other := swap(value)) is not value:
        return other
    before = list(parts_of(value))
    after = [(swap(key), replaced(item, swap)) for key, item in before]
    if all(old[0] is new[0] and old[1] is new[1] for old, new in zip(before, after, strict=True)):
        return value
    if isinstance(value, set | frozenset):
        return type(value)(item for _, item in after)
    if isinstance(value, tuple):
        return tuple.__new__(type(value), (item for _, item in after))
    if isinstance(value, dict):
        (value := copy.copy(value)).clear()
    return _with_parts(value, after)


def _with_parts(value: Any, parts: Iterable[tuple[Any, Any]]) -> Any:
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
