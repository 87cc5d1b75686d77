"""Turns the JSON Schemas that workers register into schemas of one OpenAPI document."""

import json
import re
from collections.abc import Callable, Container
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

# All else is left out. That covers Retoma's own `x-` keywords, and `default`, from which
# openapi-typescript concludes that a field is required.
_KEPT = frozenset(
    {"type", "enum", "const", "required", "title", "description", "deprecated", "format"}
    | {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minLength", "maxLength"}
    | {"minItems", "maxItems", "minProperties", "maxProperties", "contentEncoding"}
)
_ONE = ("items", "additionalProperties")
_SEVERAL = ("anyOf", "oneOf", "allOf", "prefixItems")
_LOCAL = "#/$defs/"


class Components:
    """Adds models to a document's `components.schemas`, each under a name of its own."""

    def __init__(self, schemas: dict[str, Schema]) -> None:
        self._schemas = schemas
        # By owner, model and all that the model refers to, since a name may stand for several.
        self._names: dict[tuple[str, str, str], str] = {}

    def add(self, owner: str, text: str) -> Schema:
        """Return the schema to use for a registered one. One that cannot be read takes anything."""
        try:
            return self._root(owner, _as_dict(json.loads(text)))
        except (ValueError, RecursionError):
            return {}

    def _root(self, owner: str, root: Schema) -> Schema:
        models = dict(_as_dict(root.get("$defs")))
        if "properties" in root and isinstance(title := root.get("title"), str):
            plain = {keyword: it for keyword, it in root.items() if not _is_about_root(keyword)}
            if models.setdefault(title, plain) == plain:
                return self._reference(owner, models, title)
        return _public(root, lambda name, _: self._reference(owner, models, name))

    def _reference(self, owner: str, models: Schema, model: str) -> Schema:
        if model not in models:
            return {}
        reached = {name: models[name] for name in _reached(models, model, through_objects=True)}
        identity = owner, model, json.dumps([models[model], reached], sort_keys=True)
        if identity not in self._names:

            def refer(name: str, is_in_object: bool) -> Schema:
                # TypeScript refuses a member that is defined by itself with no object in between.
                if not is_in_object and model in _reached(models, name, through_objects=False):
                    return {}
                return self._reference(owner, models, name)

            name = self._names[identity] = unused_name(f"{owner}.{model}", self._schemas)
            self._schemas[name] = {}  # taken before the fields are, which may refer to it
            self._schemas[name] = _public(models[model], refer)
        return {"$ref": f"#/components/schemas/{self._names[identity]}"}


def unused_name(wanted: str, taken: Container[str]) -> str:
    """Return a name that is not in `taken`, of the characters that OpenAPI allows in one."""
    name = stem = re.sub(r"[^A-Za-z0-9._-]", "_", wanted)
    number = 1
    while name in taken:
        name = f"{stem}_{(number := number + 1)}"
    return name


def _public(node: Any, refer: Callable[[str, bool], Schema], is_in_object: bool = False) -> Schema:
    """Copy a schema's standard keywords, with what `refer` gives in place of each reference."""
    node = _as_dict(node)
    shown = {keyword: it for keyword, it in node.items() if keyword in _KEPT}
    if isinstance(target := node.get("$ref"), str) and target.startswith(_LOCAL):
        shown |= refer(unquote(target.removeprefix(_LOCAL)), is_in_object)
    for keyword in _ONE:
        if isinstance(inner := node.get(keyword), bool):
            shown[keyword] = inner
        elif inner is not None:
            shown[keyword] = _public(inner, refer, is_in_object or keyword != "items")
    for keyword in _SEVERAL:
        if isinstance(inner := node.get(keyword), list):
            shown[keyword] = [_public(each, refer, is_in_object) for each in inner]
    if "x-required" in node:  # a field may be spelt in several ways, and a client needs one
        shown["required"] = node["x-required"]
        shown.pop("allOf", None)
    if "properties" in node:
        required = shown.get("required")
        shown["properties"] = {
            name: _public(field, refer, True)
            for name, field in _as_dict(node["properties"]).items()
            if "x-hidden" not in _as_dict(field)
            or (isinstance(required, list) and name in required)
        }
    elif shown.get("type") == "object":
        shown.setdefault("additionalProperties", True)  # or generators take it to be empty
    return shown


def _reached(models: Schema, start: str, *, through_objects: bool) -> set[str]:
    """Return the models that one refers to, directly or not."""
    found: set[str] = set()
    waiting = [start]
    while waiting:
        for name, is_in_object in _references(models.get(waiting.pop())):
            if name in models and name not in found and (through_objects or not is_in_object):
                found.add(name)
                waiting.append(name)
    return found


def _references(node: Any) -> list[tuple[str, bool]]:
    found: list[tuple[str, bool]] = []

    def note(name: str, is_in_object: bool) -> Schema:
        found.append((name, is_in_object))
        return {}

    _public(node, note)
    return found


def _is_about_root(keyword: str) -> bool:
    return keyword == "$defs" or keyword.startswith("x-retoma-")


def _as_dict(node: Any) -> Schema:
    return node if isinstance(node, dict) else {}
