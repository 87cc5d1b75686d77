"""Rewrites the common annotations that pydantic cannot take as they are."""

import sys
import types
import typing
from collections.abc import Callable
from typing import Any

import typing_extensions

# These hold users' values, which may look like schemas.
_OPAQUE = frozenset({"default", "expected", "members", "metadata"})


def with_readable_typed_dicts(annotation: Any, enclosing: tuple[Any, ...] = ()) -> Any:
    """Before Python 3.12 pydantic refuses `typing.TypedDict`: rebuild each from the backport."""
    if sys.version_info >= (3, 12) or annotation in enclosing:
        return annotation
    if typing.is_typeddict(annotation):
        fields = {}
        for name, hint in typing.get_type_hints(annotation, include_extras=True).items():
            hint = with_readable_typed_dicts(hint, (*enclosing, annotation))
            is_marked = typing.get_origin(hint) in (typing.Required, typing.NotRequired)
            if name in annotation.__optional_keys__ and not is_marked:
                hint = typing.NotRequired[hint]
            fields[name] = hint
        return typing.cast(Any, typing_extensions.TypedDict)(annotation.__name__, fields)
    origin, args = typing.get_origin(annotation), typing.get_args(annotation)
    rebuilt = tuple(with_readable_typed_dicts(arg, enclosing) for arg in args)
    if all(new is old for new, old in zip(rebuilt, args, strict=True)):
        return annotation
    generic: Any = typing.Union if origin is types.UnionType else origin
    return generic[rebuilt[0] if len(rebuilt) == 1 else rebuilt]


def with_iterables_as_lists(node: Any) -> Any:
    """Return a core schema in which `Iterable[T]` decodes to a list, not a one-shot iterator.

    The message types of the model vendors' SDKs declare their lists that way.
    """
    return map_schemas(node, lambda it: {**it, "type": "list"} if it["type"] == "generator" else it)


def map_schemas(node: Any, change: Callable[[dict[str, Any]], Any]) -> Any:
    """Copy a core schema, with `change` applied to each schema in it, innermost first."""
    if type(node) in (list, tuple):
        return type(node)(map_schemas(item, change) for item in node)
    if type(node) is not dict:
        return node
    is_schema = isinstance(node.get("type"), str)
    rebuilt = {
        key: item if is_schema and key in _OPAQUE else map_schemas(item, change)
        for key, item in node.items()
    }
    return change(rebuilt) if is_schema else rebuilt
