"""Writes a type's validation rules as JSON, which a server can apply without the user's code.

The rules are pydantic's core schema with the classes and functions taken out. Whatever is taken
out only makes them accept more, so a server never refuses what a worker would accept.
"""

import enum
import ipaddress
import json
import re
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import SchemaValidator, to_jsonable_python

Node = dict[str, Any]

_BOUNDS = ("gt", "ge", "lt", "le", "multiple_of")
# JSON has no notation for the bounds of these, so they travel as text.
_TEXTUAL = frozenset({"decimal", "date", "time", "datetime", "timedelta"})
_SEQUENCES = frozenset({"list", "deque", "set", "frozenset", "tuple"})
_MAPPINGS = frozenset({"dict", "frozendict", "ordered-dict", "counter"})
_CLASSES = frozenset({"model", "dataclass", "named-tuple"})
# Fractions are left to the worker, because "1e999999999" takes minutes to read as one.
_KEPT = frozenset({
    "any", "none", "bool", "int", "float", "complex", "str", "bytes", "uuid", "url", "json",
    "multi-host-url", "literal", "enum", "default", "nullable", "union", "tagged-union",
    "lax-or-strict", "custom-error", "definitions", "definition-ref", "typed-dict",
    "typed-dict-field", "model-fields", "model-field", "dataclass-args", "dataclass-field",
    "named-tuple-field", *_TEXTUAL, *_SEQUENCES, *_MAPPINGS, *_CLASSES,
})  # fmt: skip
_CHILDREN = frozenset({
    "schema", "items_schema", "keys_schema", "values_schema", "extras_schema", "choices",
    "extras_keys_schema", "lax_schema", "strict_schema", "definitions", "fields",
})  # fmt: skip
# These say how a value is built or written, and not which values are valid.
_IGNORED = re.compile(
    "(ser_|serializ|default|computed_|generic_|missing|post_init|regex_engine|validate_default)"
    ".*|cls|metadata|title|members|ref|frozen|slots"
)
_ADDRESSES = {
    name: getattr(ipaddress, name)
    for version in ("IPv4", "IPv6")
    for name in (f"{version}Address", f"{version}Network", f"{version}Interface")
}
# Pydantic's own functions that wrap a valid value in its class, and refuse nothing.
_CONVERTERS = frozenset({
    "path_validator", "wrap_val", "defaultdict_validator", "deque_validator", "SecretStr",
    "SecretBytes", "init_private_attributes",
})  # fmt: skip


class Rules:
    """Extracts the rules of a core schema. `complete` says whether the worker checks no more."""

    def __init__(self, core: Any) -> None:
        self.complete = True
        self._refs: dict[str, str] = {}
        self._config: Node = {}
        self.root = self._node(core)

    def _node(self, core: Node) -> Node:
        outer, self._config = self._config, core.get("config", self._config)
        node = self._simplified(core)
        self._config = outer
        if "ref" in core:
            node = {**node, "ref": self._ref(core["ref"])}
        return node

    def _ref(self, name: str) -> str:
        """Number the references, since pydantic's names differ from process to process."""
        return self._refs.setdefault(name, str(len(self._refs)))

    def _anything(self) -> Node:
        self.complete = False
        return {"type": "any"}

    def _simplified(self, core: Node) -> Node:
        kind = core["type"]
        if kind == "json-or-python":
            return self._node(core["json_schema"])
        if kind == "chain":
            self.complete &= all(_only_converts(step) for step in core["steps"][1:])
            return self._node(core["steps"][0])
        if kind == "function-after" or _only_converts(core):
            self.complete &= _only_converts(core)
            return self._node(core["schema"])
        if kind == "lax-or-strict":
            made_by = _function(core["strict_schema"].get("json_schema", {}))
            if any(made_by is address for address in _ADDRESSES.values()):
                return {"type": "address", "name": made_by.__name__}
        if kind == "tagged-union" and callable(core["discriminator"]):
            self.complete = False
            return {"type": "union", "choices": [*map(self._node, core["choices"].values())]}
        # Code that sees the raw input may accept any shape.
        if kind not in _KEPT or core.get("custom_init") or is_open_enum(core):
            return self._anything()
        try:
            return self._copied(core)
        except TypeError:
            return self._anything()

    def _copied(self, core: Node) -> Node:
        kind = core["type"]
        node = {}
        for key, item in core.items():
            if key in _CHILDREN:
                node[key] = self._children(item, tagged=kind == "tagged-union")
            elif key == "config":
                node[key] = {k: v for k, v in item.items() if not _IGNORED.fullmatch(k)}
            elif key == "schema_ref":
                node[key] = self._ref(item)
            elif key == "expected":
                node[key] = [*map(self._constant, item)]
            elif key in _BOUNDS and kind in _TEXTUAL:
                node[key] = to_jsonable_python(item)
            elif key == "pattern" and not self._is_linear(core):
                self.complete = False
            elif not _IGNORED.fullmatch(key) and item is not None:
                if _is_json(item):
                    node[key] = item
                else:
                    self.complete = False
        if kind == "enum":
            node["values"] = [self._constant(member.value) for member in core["members"]]
        elif kind == "default":
            self.complete &= not core.get("validate_default", self._config.get("validate_default"))
        elif core.get("post_init"):
            self.complete &= _is_converter(getattr(core["cls"], "model_post_init", None))
        elif kind in ("set", "frozenset") and _members_may_merge(core):
            self.complete &= "min_length" not in node and "max_length" not in node
            node.pop("max_length", None)
            node["type"] = "list"
        elif kind in _MAPPINGS and "max_length" in node and not self.complete:
            del node["max_length"]  # a validator may make two keys one
        return node

    def _children(self, item: Any, *, tagged: bool = False) -> Any:
        if tagged:
            return [[self._constant(tag), self._node(choice)] for tag, choice in item.items()]
        if isinstance(item, tuple):  # a union's choice, with a label
            return self._node(item[0])
        if isinstance(item, list):
            return [it if isinstance(it, str) else self._children(it) for it in item]
        if isinstance(item.get("type"), str):
            return self._node(item)
        return {name: self._node(field) for name, field in item.items()}

    def _constant(self, value: Any) -> Any:
        if isinstance(value, enum.Enum):
            self.complete &= isinstance(value, str | int)
            value = value.value
        if type(value) not in (str, int, float, bool, type(None)) or not _is_json(value):
            raise TypeError
        return value

    def _is_linear(self, core: Node) -> bool:
        """Return whether a pattern uses the engine that no text can stall, unlike Python's."""
        engine = core.get("regex_engine", self._config.get("regex_engine"))
        return isinstance(core["pattern"], str) and engine != "python-re"


def is_open_enum(core: Any) -> bool:
    """Return whether this is an enum that has values beyond those that it lists, as flags do."""
    stock = vars(enum.Enum)["_missing_"].__func__
    return core["type"] == "enum" and getattr(core["cls"]._missing_, "__func__", None) is not stock


def _function(core: Node) -> Any:
    function = core.get("function")
    function = function.get("function") if isinstance(function, dict) else None
    return getattr(function, "func", function)


def _is_converter(function: Any) -> bool:
    module = getattr(function, "__module__", None) or ""
    return module.startswith("pydantic.") and getattr(function, "__name__", "") in _CONVERTERS


def _only_converts(core: Node) -> bool:
    return "schema" in core and _is_converter(_function(core))


def _members_may_merge(core: Node) -> bool:
    """Return whether it takes the user's code to tell that two members of a set are the same."""
    kind = core.get("items_schema", {}).get("type", "any")
    return kind not in {"any", "bool", "int", "float", "str", "bytes", "uuid", "literal", *_TEXTUAL}


def _is_json(value: Any) -> bool:
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        return False
    return True


def validator_of(rules: Node, config: Any, *, fail_fast: bool = False) -> SchemaValidator:
    """Build a validator from `Rules.root`. With `fail_fast`, a list reports only one bad item."""

    def revived(item: Any) -> Any:
        if isinstance(item, list):
            return [*map(revived, item)]
        if not isinstance(item, dict):
            return item
        if not isinstance(kind := item.get("type"), str):
            return {name: revived(field) for name, field in item.items()}
        if kind == "address":
            address = TypeAdapter(_ADDRESSES[item["name"]]).core_schema
            return {**address, "ref": item["ref"]} if "ref" in item else address
        if kind not in _KEPT:
            raise ValueError(f"unknown rule {kind!r:.40}")
        node = {key: revived(part) if key in _CHILDREN else part for key, part in item.items()}
        if "python-re" in (node.get("regex_engine"), node.get("config", {}).get("regex_engine")):
            raise ValueError("a pattern could stall the server")
        if fail_fast and kind in _SEQUENCES | _MAPPINGS:
            node["fail_fast"] = True
        return _with_stand_ins(node)

    return SchemaValidator(revived(rules), config)


def _with_stand_ins(node: Node) -> Node:
    """Put back what JSON could not hold, with empty classes in place of the user's."""
    kind = node["type"]
    if kind in _TEXTUAL:
        read = SchemaValidator({"type": kind}).validate_python
        node.update({key: read(node[key]) for key in _BOUNDS if key in node})
    elif kind == "enum":
        members = {f"m{index}": value for index, value in enumerate(node.pop("values"))}
        mixin = {"str": str, "int": int, "float": float}.get(node.get("sub_type", ""))
        create: Any = enum.Enum
        node["cls"] = create("choice", members, type=mixin)
        node["members"] = list(node["cls"])
    elif kind == "tagged-union":
        node["choices"] = dict(node["choices"])
    elif kind == "default":
        node["default"] = None
    elif kind == "named-tuple":
        node["cls"] = _Row
    elif kind in _CLASSES:
        node.update(cls=type("object", (), {}), slots=False)
    return node


class _Row(tuple[Any, ...]):
    """Stands in for any named tuple."""

    def __new__(cls, *items: Any, **named: Any) -> "_Row":
        return super().__new__(cls, (*items, *named.values()))
