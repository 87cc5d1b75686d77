"""Makes a form from a JSON Schema, and turns a filled-in form back into JSON.

Whatever has no simple control is typed as JSON. Values are put together as text, so that numbers
stay exact; the API then checks the whole against the schema.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any, Literal

from retoma._shared.errors import InvalidArgument, InvalidPayload
from retoma_server.views import json_text

_DEEPEST = 3
_MOST_FIELDS = 60
_MOST_BUTTONS = 4
# Only these names: "Approve" would mislabel a field such as `approval_required`.
_APPROVING = re.compile(r"(is_?)?(approved?|approval|accept(ed)?)", re.IGNORECASE)
# Each format of a time, with an example.
_TIMES = {"date": "2026-12-31", "date-time": "2026-12-31 17:30", "time": "17:30"}
_FORMATS = (*_TIMES, "duration", "decimal", "uuid", "uri", "email")
_NUMBER = re.compile(r"([+-]?)0*([0-9]+)?(\.[0-9]+)?([eE][+-]?[0-9]+)?")


@dataclass
class Control:
    """Describes one input of a form, or a group of them."""

    # The input's name, and the key of its value in the object that holds it.
    name: str
    key: str
    label: str
    kind: Literal["group", "choice", "text", "integer", "number", "json"] = "json"
    required: bool = True
    nullable: bool = False
    hint: str = ""
    default: str = ""
    example: str = ""
    # Set for text in a known format, such as a date's, which has no spaces around it.
    format: str = ""
    # Labels by JSON text.
    choices: dict[str, str] = field(default_factory=dict)
    members: list["Control"] = field(default_factory=list)

    @property
    def needs_input(self) -> bool:
        return self.required and not self.nullable

    def read(self, given: Mapping[str, str], unreadable: dict[str, str]) -> str | None:
        """Return the value as JSON text, or None to leave it out.

        What cannot be read becomes null, and `unreadable` gets the reason under the control's name.
        """
        if self.kind == "group":
            values = [(member.key, member.read(given, unreadable)) for member in self.members]
            pairs = [f"{_dumps(key)}:{value}" for key, value in values if value is not None]
            return "{" + ",".join(pairs) + "}"
        try:
            return self._parse(given.get(self.name, ""))
        except InvalidArgument as error:
            unreadable[self.name] = str(error)
            return "null"

    def fill(self, text: str) -> dict[str, str]:
        """Return what the controls must hold to stand for this valid JSON text."""
        if self.kind == "group":
            values = dict(json_text.members(text) if text.startswith("{") else ())
            filled = (it.fill(values[it.key]) for it in self.members if it.key in values)
            return {name: value for each in filled for name, value in each.items()}
        if text == "null":
            return {}
        if text.startswith('"') and self.kind != "json":
            string = json.loads(text)
            return {self.name: _dumps(string) if self.kind == "choice" else string}
        return {self.name: text}

    def _parse(self, text: str) -> str | None:
        is_free_text = self.kind == "text" and not self.format
        if not is_free_text:
            text = text.strip()
        if not text:
            if not self.required:
                return None
            if self.nullable:
                return "null"
            if not is_free_text:
                raise InvalidPayload(f"{self.label} needs a value")
        if self.format in _TIMES and _NUMBER.fullmatch(text):
            # Pydantic would read "20261231" as a number of seconds since 1970.
            example = _TIMES[self.format]
            raise InvalidPayload(f"{self.label} is {text!r:.40}: write it as in {example}")
        if self.kind == "text":
            return _dumps(text)
        if self.kind in ("integer", "number"):
            return self._number(text)
        return json_text.check(text, self.label)

    def _number(self, text: str) -> str:
        found = _NUMBER.fullmatch(text) if len(text) < 1000 else None
        # Pydantic would read "1.000", which is a thousand in much of the world, as 1.
        is_grouped = self.kind == "integer" and ".000" in text
        if found is None or is_grouped or not re.match(r"[+-]?\.?[0-9]", text):
            example = "42" if self.kind == "integer" else "42.50"
            raise InvalidPayload(f"{self.label} is {text!r:.40}: write a number such as {example}")
        sign, whole, fraction, exponent = found.groups("")
        return f"{sign.strip('+')}{whole or 0}{fraction}{exponent}"


class Form:
    """Holds the controls for a signal's type."""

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
        # Whether its buttons are Approve and Reject.
        self.is_verdict = False
        # What it stands for if its only control is left empty.
        self._empty = "null"
        if self.buttons and set(self.buttons.choices) == {"true", "false"}:
            if _APPROVING.fullmatch(self.buttons.key):
                self.buttons.choices = {"true": "Approve", "false": "Reject"}
                self.is_verdict = True
            elif self.buttons is not self.root:
                self.question = self.buttons.label
        elif self.buttons and list(self.buttons.choices) == ["true"]:
            self.buttons.choices = {"true": "Send"}

    @classmethod
    def for_json(cls, name: str) -> "Form":
        """Build a form with one control of this name, for any JSON. Left empty, it sends true."""
        form = cls("", name)
        form.root.name, form.root.label, form.root.required = name, "Payload", False
        form._empty = form.root.default = "true"
        return form

    def read(self, given: Mapping[str, str]) -> str:
        """Return the JSON that a filled-in form stands for, or raise `InvalidPayload`."""
        text, unreadable = self.draft(given)
        if unreadable:
            raise InvalidPayload("; ".join(unreadable.values()))
        return text

    def draft(self, given: Mapping[str, str]) -> tuple[str, dict[str, str]]:
        """Return as much of the JSON as can be read, and why each other control cannot be."""
        unreadable: dict[str, str] = {}
        return self.root.read(given, unreadable) or self._empty, unreadable

    def fill(self, text: str) -> dict[str, str]:
        """Return what each control must hold to show this JSON, as far as the controls can."""
        try:
            return self.root.fill(json_text.check(text.strip(), "the answer"))
        except InvalidArgument:
            return {}

    def locate(self, path: Sequence[str]) -> tuple[Control, Sequence[str]]:
        """Return the innermost control that holds the value at a path, and the path within it."""
        control = self.root
        while path and (member := next((m for m in control.members if m.key == path[0]), None)):
            control, path = member, path[1:]
        return control, path

    def _control(self, raw: Any, name: str, key: str, *, required: bool, depth: int) -> Control:
        outer = _as_dict(raw)
        schema, nullable = self._resolve(outer)
        label = outer.get("title") or key.replace("_", " ").capitalize()
        control = Control(name, key, str(label), required=required, nullable=nullable)
        control.hint = str(outer.get("description", "")) if depth else ""
        if outer.get("default") not in (None, ""):
            default = outer["default"]
            control.default = default if isinstance(default, str) else _dumps(default)
        if isinstance(examples := outer.get("examples"), list) and examples:
            control.example = str(examples[0])
        kind = schema.get("type")
        listed = [schema["const"]] if "const" in schema else schema.get("enum")
        if isinstance(listed, list) and listed:
            control.kind, control.choices = "choice", dict(_choices(listed))
        elif kind == "boolean":
            control.kind, control.choices = "choice", dict(_choices([True, False]))
        elif kind == "string":
            control.kind = "text"
            named = schema.get("format") or schema.get("x-format")
            control.format = str(named) if named in _FORMATS else ""
        elif kind in ("integer", "number"):
            control.kind = kind
        elif kind == "object" and control.needs_input and depth < _DEEPEST:
            self._add_members(control, schema, depth)
        return control

    def _add_members(self, group: Control, schema: dict[str, Any], depth: int) -> None:
        properties = _as_dict(schema.get("properties"))
        needed = schema.get("x-required") or schema.get("required")
        if "properties" not in schema or len(properties) > self._room:
            return
        self._room -= len(properties)
        group.kind = "group"
        for index, (key, member) in enumerate(properties.items()):
            required = isinstance(needed, list) and key in needed
            if _as_dict(member).get("x-hidden") and not required:
                continue
            group.members.append(
                self._control(
                    member, f"{group.name}.{index}", key, required=required, depth=depth + 1
                )
            )

    def _resolve(self, schema: dict[str, Any]) -> tuple[dict[str, Any], bool]:
        """Follow local references, and take null out of a union."""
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
                    others = [others[1] | {"format": "decimal"}]
                if len(others) != 1:
                    break
                schema = others[0]
            else:
                break
        return schema, nullable


def digest(facts: object) -> str:
    """Return a short text by which a form that is sent says what it was made from."""
    return blake2b(repr(facts).encode(), digest_size=10).hexdigest()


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
