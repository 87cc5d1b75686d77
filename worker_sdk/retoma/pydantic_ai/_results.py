"""Stores a tool's result so that the model and the agent's hooks get what they would outside.

Pydantic AI's own JSON codec writes a model's fields by name and reads back a dict. So the model
would miss the aliases, and a hook that looks for the class would not find it.
"""

import dataclasses
import json
import sys
from contextlib import suppress
from functools import lru_cache, reduce
from typing import Any

from pydantic import BaseModel, TypeAdapter
from pydantic_ai.durable_exec import JSON_CODEC, DurabilityCodec

from retoma import InvalidPayload
from retoma._authoring.integration import Encoded, codec_for, require_instance

_KEY = "retoma_type"
_WHAT = "a tool's result"
_adapter = lru_cache(TypeAdapter)


class ResultCodec(DurabilityCodec):
    """Keeps the class of a tool's result if that is a model, a dataclass or a list of one."""

    def dump(self, tp: Any, value: Any) -> Any:
        if getattr(value, "kind", None) != "tool_return":
            return JSON_CODEC.dump(tp, value)
        payload = _adapter(tp).dump_python(value, mode="json")
        result = value.result
        is_list = type(result) is list and bool(result)
        kind = type(result[0] if is_list else result)
        if not kind.__module__.startswith("pydantic_ai."):
            payload["result"] = _adapter(tp).dump_python(value, mode="json", by_alias=True)[
                "result"
            ]
            name = f"{kind.__module__}:{kind.__qualname__}"
            if _is_structured(kind) and _find(name) is kind:
                with suppress(InvalidPayload):  # it stays plain JSON
                    data = codec_for(_annotation(kind, is_list)).encode(result, _WHAT)
                    own = None if json.loads(data) == payload["result"] else data.decode()
                    payload[_KEY] = [name, is_list, own, getattr(data, "traits", "")]
        return payload

    def load(self, tp: Any, payload: Any) -> Any:
        if not isinstance(payload, dict) or payload.get("kind") != "tool_return":
            return JSON_CODEC.load(tp, payload)
        value = JSON_CODEC.load(tp, {key: part for key, part in payload.items() if key != _KEY})
        if _KEY not in payload:
            return value
        name, is_list, own, traits = payload[_KEY]
        data = Encoded((own or json.dumps(payload["result"])).encode())
        data.traits = traits
        with suppress(InvalidPayload):
            if _is_structured(kind := _find(name)):
                result = codec_for(_annotation(kind, is_list)).timeless.decode(data, _WHAT)
                return dataclasses.replace(value, result=result)
        require_instance("an agent's run").loop.refuse(
            f"A tool's result is recorded as {name.replace(':', '.')}, but this code cannot read "
            "it as that. Bring the class back, or import it under that name too. Nothing is lost."
        )


def _annotation(kind: Any, is_list: bool) -> Any:
    return list[kind] if is_list else kind


def _is_structured(kind: object) -> bool:
    return isinstance(kind, type) and (
        issubclass(kind, BaseModel) or dataclasses.is_dataclass(kind)
    )


def _find(name: str) -> object:
    """Look a class up among the modules that are loaded. A history never causes an import."""
    module, _, path = name.partition(":")
    found: object = sys.modules.get(module)
    return reduce(lambda owner, part: getattr(owner, part, None), path.split("."), found)
