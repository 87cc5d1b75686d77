"""A form made from a JSON Schema, and the JSON that a filled-in form stands for.

Whatever has no simple control is typed as JSON. Values are put together as text, so that numbers
stay exact; the API then checks the whole against the schema.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from retoma._errors import InvalidPayload
from retoma_server.web import jsontext

_DEEPEST = 3
_MOST_FIELDS = 60
_MOST_BUTTONS = 4
_APPROVING = re.compile(r"(is_)?(approv|accept)", re.IGNORECASE)
_NUMBER = re.compile(r"([+-]?)0*([0-9]+)?(\.[0-9]+)?([eE][+-]?[0-9]+)?")


@dataclass
class Control:
    # The input's name, and the key of its value in the object that holds it.
    name: str
    key: str
    label: str
    kind: Literal["group", "choice", "text", "integer", "number", "json"] = "json"
    required: bool = True
    nullable: bool = False
    hint: str = ""
    default: str = ""
    # Labels by JSON text.
    choices: dict[str, str] = field(default_factory=dict)
    members: list["Control"] = field(default_factory=list)

    @property
    def needs_input(self) -> bool:
        return self.required and not self.nullable

    def read(self, given: Mapping[str, str]) -> str | None:
        """The value as JSON text, or None to leave it out."""
        if self.kind == "group":
            values = [(member.key, member.read(given)) for member in self.members]
            pairs = [f"{_dumps(key)}:{value}" for key, value in values if value is not None]
            return "{" + ",".join(pairs) + "}"
        text = given.get(self.name, "")
        if self.kind != "text":
            text = text.strip()
        if not text:
            if not self.required:
                return None
            if self.nullable:
                return "null"
            if self.kind != "text":
                raise InvalidPayload(f"{self.label} needs a value")
        if self.kind == "text":
            return _dumps(text)
        if self.kind in ("integer", "number"):
            return self._number(text)
        return jsontext.check(text, self.label)

    def _number(self, text: str) -> str:
        found = _NUMBER.fullmatch(text) if len(text) < 1000 else None
        if found is None or not re.match(r"[+-]?\.?[0-9]", text):
            example = "42" if self.kind == "integer" else "42.50"
            raise InvalidPayload(f"{self.label} is {text!r:.40}: write a number such as {example}")
        sign, whole, fraction, exponent = found.groups("")
        return f"{sign.strip('+')}{whole or 0}{fraction}{exponent}"


class Form:
    def __init__(self, schema: str, signal: str) -> None:
        self._schema = {}
        with suppress(ValueError, RecursionError):
            self._schema = _as_dict(json.loads(schema))
        self._room = _MOST_FIELDS
        self.root = self._control(self._schema, "v", signal, required=True, depth=0)
        self.root.label = "Answer"
        # With one real question, its choices are the buttons that send the form.
        top = self.root.members if self.root.kind == "group" else [self.root]
        questions = [it for it in top if it.kind == "choice" and it.needs_input]
        self.buttons = None
        if len(questions) == 1 and len(questions[0].choices) <= _MOST_BUTTONS:
            self.buttons = questions[0]
        self.controls = [it for it in top if it is not self.buttons]
        self.question = ""
        if self.buttons and set(self.buttons.choices) == {"true", "false"}:
            if _APPROVING.match(self.buttons.key):
                self.buttons.choices = {"true": "Approve", "false": "Reject"}
            elif self.buttons is not self.root:
                self.question = self.buttons.label
        elif self.buttons and list(self.buttons.choices) == ["true"]:
            self.buttons.choices = {"true": "Send"}

    def read(self, given: Mapping[str, str]) -> str:
        return self.root.read(given) or "null"

    def _control(self, raw: Any, name: str, key: str, *, required: bool, depth: int) -> Control:
        outer = _as_dict(raw)
        schema, nullable = self._resolve(outer)
        label = outer.get("title") or key.replace("_", " ").capitalize()
        control = Control(name, key, str(label), required=required, nullable=nullable)
        control.hint = str(outer.get("description", "")) if depth else ""
        if outer.get("default") not in (None, ""):
            default = outer["default"]
            control.default = default if isinstance(default, str) else _dumps(default)
        kind = schema.get("type")
        listed = [schema["const"]] if "const" in schema else schema.get("enum")
        if isinstance(listed, list) and listed:
            control.kind, control.choices = "choice", dict(_choices(listed))
        elif kind == "boolean":
            control.kind, control.choices = "choice", dict(_choices([True, False]))
        elif kind == "string":
            control.kind = "text"
        elif kind in ("integer", "number"):
            control.kind = kind
        elif kind == "object" and control.needs_input and depth < _DEEPEST:
            self._add_members(control, schema, depth)
        return control

    def _add_members(self, group: Control, schema: dict[str, Any], depth: int) -> None:
        properties, needed = _as_dict(schema.get("properties")), schema.get("required")
        if "properties" not in schema or len(properties) > self._room:
            return
        self._room -= len(properties)
        group.kind = "group"
        for index, (key, member) in enumerate(properties.items()):
            required = isinstance(needed, list) and key in needed
            group.members.append(
                self._control(
                    member, f"{group.name}.{index}", key, required=required, depth=depth + 1
                )
            )

    def _resolve(self, schema: dict[str, Any]) -> tuple[dict[str, Any], bool]:
        """Follows local references, and takes null out of a union."""
        nullable = False
        for _ in range(8):
            options = schema.get("anyOf")
            if isinstance(reference := schema.get("$ref"), str):
                definitions = _as_dict(self._schema.get("$defs"))
                schema = _as_dict(definitions.get(reference.removeprefix("#/$defs/")))
            elif isinstance(options, list):
                others = [_as_dict(it) for it in options if it != {"type": "null"}]
                nullable = nullable or len(others) < len(options)
                # A decimal is a number or a string. Only as a string does it keep its digits.
                if [it.get("type") for it in others] == ["number", "string"]:
                    del others[0]
                if len(others) != 1:
                    break
                schema = others[0]
            else:
                break
        return schema, nullable


def _choices(values: list[Any]) -> Iterator[tuple[str, str]]:
    for value in values:
        if isinstance(value, bool):
            yield _dumps(value), "Yes" if value else "No"
        else:
            yield _dumps(value), value if isinstance(value, str) and value else _dumps(value)


def _as_dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
