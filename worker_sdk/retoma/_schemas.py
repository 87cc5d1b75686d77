"""JSON Schemas that a server can enforce without refusing what a worker would accept."""

import enum
import json
from typing import Any, NoReturn

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

# Validators disagree on these (regex dialects, float division, naive times), or pydantic is laxer.
_UNRELIABLE = ("format", "pattern", "multipleOf", "uniqueItems", "discriminator", "propertyNames")
_SUBSCHEMAS = ("items", "additionalProperties", "anyOf", "allOf", "prefixItems")
_NAMED_SUBSCHEMAS = ("properties", "$defs")


class _Generator(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default", "skipped-discriminator"}  # noqa: RUF012
    has_aliases = False

    def _anything(self, schema: Any) -> JsonSchemaValue:
        return {}

    # Code that sees the raw input may accept any shape.
    function_before_schema = function_wrap_schema = function_plain_schema = _anything

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> JsonSchemaValue:
        return {}

    def enum_schema(self, schema: Any) -> JsonSchemaValue:
        lists_every_value = (
            schema["cls"]._missing_.__func__ is vars(enum.Enum)["_missing_"].__func__
        )
        return super().enum_schema(schema) if lists_every_value else {}

    def field_is_required(self, field: Any, total: bool) -> bool:
        if "validation_alias" in field:  # it may come under either name
            self.has_aliases = True
            return False
        return super().field_is_required(field, total)

    def generate(self, schema: Any, mode: Any = "validation") -> JsonSchemaValue:
        generated = super().generate(schema, mode)
        self._loosen(generated)
        return generated

    def _loosen(self, node: Any) -> None:
        if isinstance(node, list):
            for item in node:
                self._loosen(item)
        if not isinstance(node, dict):
            return
        for keyword in _UNRELIABLE:
            node.pop(keyword, None)
        has_unlisted_keys = node.pop("patternProperties", None) or self.has_aliases
        if has_unlisted_keys and node.get("additionalProperties") is False:
            del node["additionalProperties"]
        if "oneOf" in node:
            node["anyOf"] = node.pop("oneOf")
        for keyword in _SUBSCHEMAS:
            self._loosen(node.get(keyword))
        for keyword in _NAMED_SUBSCHEMAS:
            self._loosen(list(node.get(keyword, {}).values()))


def schema_of(adapter: TypeAdapter[Any], *, by_alias: bool = True) -> dict[str, Any]:
    """The schema in validation mode, or `{}` where none can be made."""
    try:
        schema = adapter.json_schema(by_alias=by_alias, schema_generator=_Generator)
        json.dumps(schema, allow_nan=False)
    except Exception:  # a type's own schema hooks may raise anything
        return {}
    return schema


def lacks_path(root: dict[str, Any], path: list[str], node: Any = None) -> bool:
    """Whether the path certainly leads to a field that the schema does not list."""
    node = root if node is None else node
    if not path or not isinstance(node, dict):
        return False
    if "$ref" in node:
        target = root.get("$defs", {}).get(node["$ref"].rpartition("/")[2], {})
        return lacks_path(root, path, target)
    if "anyOf" in node:
        options = [option for option in node["anyOf"] if option.get("type") != "null"]
        return all(lacks_path(root, path, option) for option in options)
    if path[0] in node.get("properties", ()):
        return lacks_path(root, path[1:], node["properties"][path[0]])
    return "properties" in node and not node.get("additionalProperties")


def never_fetch(uri: str) -> NoReturn:
    raise ValueError(f"a schema may not refer to {uri}")


def accepts(schema: dict[str, Any], data: bytes) -> bool:
    import jsonschema_rs  # few processes ever need it

    try:
        return jsonschema_rs.is_valid(schema, json.loads(data), retriever=never_fetch)
    except (ValueError, RecursionError):
        return False
