"""Encodes and decodes payloads, which are UTF-8 JSON text typed from annotations.

The law: a value comes back as it was sent, or is refused when it is encoded. Encoding proves this
by decoding its own output, and what the text cannot say travels beside it as traits. The few
changes that are allowed are listed in docs/payloads.md.
"""

import copy
import inspect
import os
import typing
from asyncio import _get_running_loop
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from math import isfinite
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic_core import SchemaSerializer, SchemaValidator, from_json, to_json

from retoma._payloads import schemas, unvalidated
from retoma._payloads.annotations import (
    map_schemas,
    with_iterables_as_lists,
    with_readable_typed_dicts,
)
from retoma._payloads.checking import CORE_CONFIG, Misfit, SchemaCheck, read_laxly
from retoma._payloads.coercion import coerced
from retoma._payloads.comparing import Comparison, container_traits
from retoma._payloads.decimals import rounded_decimal
from retoma._payloads.encoded import Encoded
from retoma._payloads.roundtrip import (
    MAX_DEPTH,
    TOO_DEEP,
    Flaw,
    member_key,
    parts_of,
    require_native,
    require_storable,
    type_name,
    with_sorted_sets,
)
from retoma._payloads.traits import Moved, Traits, restore
from retoma._shared.errors import InvalidArgument, InvalidPayload, PayloadTooLarge
from retoma._shared.sizes import byte_count


def _configured_limit() -> int:
    text = os.environ.get("RETOMA_MAX_PAYLOAD_BYTES", "").strip() or str(16 * 1024 * 1024)
    if not (limit := byte_count(text, "RETOMA_MAX_PAYLOAD_BYTES")):
        raise InvalidArgument(
            f"RETOMA_MAX_PAYLOAD_BYTES is {text!r:.40}: give a number of bytes, such as 16777216"
        )
    return limit


MAX_PAYLOAD_BYTES = _configured_limit()

_SCALARS = frozenset({str, int, float, bool, type(None)})
_LONGEST_INT = 10**4000  # JSON parsers, Python's among them, give up soon after
_CONFIG = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
# Tried in order until one comes back the same. Names serve models whose serialization aliases
# cannot be read back, and leaving out unset fields serves defaults that break their own type.
_SPELLINGS: tuple[dict[str, Any], ...] = (
    {"by_alias": True},
    {"by_alias": False},
    {"by_alias": True, "exclude_unset": True},
)


class Codec:
    """Encodes and decodes values of one annotation. `what` names the value in error messages."""

    _is_result = False

    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation
        self._untyped = annotation is Any or annotation is object
        self._name = annotation.__name__ if isinstance(annotation, type) else f"{annotation!r:.100}"
        self._direct = _SCALARS if self._untyped else {s for s in _SCALARS if s is annotation}
        # Text, an integer or a bool, which JSON holds as it is.
        self.is_scalar = any(annotation is kind for kind in (str, int, bool))
        try:
            # The NewType lets the config reach dataclasses and TypedDicts; models keep their own.
            wrapped = typing.cast(Any, typing.NewType)(
                "Payload", with_readable_typed_dicts(annotation)
            )
            self._adapter: TypeAdapter[Any] = TypeAdapter(wrapped, config=_CONFIG)
            self._adapter.rebuild(raise_errors=True)
            core = self._core = with_iterables_as_lists(self._adapter.core_schema)
            self._validator = SchemaValidator(core, CORE_CONFIG)
            self._validate = self._validator.validate_json
            self._dump: Callable[..., bytes] = SchemaSerializer(core, CORE_CONFIG).to_json
        except Exception as error:
            unknown = getattr(error, "code", None) == "schema-for-unknown-type"
            reason = str(error).partition(". Set `")[0] if unknown else brief(error)
            raise InvalidPayload(
                f"{self._name} cannot be a payload type ({reason:.200}): use a pydantic model, "
                "a dataclass, a TypedDict or plain values"
            ) from None

    @cached_property
    def for_results(self) -> "Codec":
        """Return a variant for the results of finished work, which refuses as few as it can."""
        if self._is_result:
            return self
        twin = copy.copy(self)
        twin._is_result = True
        return twin

    @cached_property
    def timeless(self) -> "Codec":
        """Return a variant without checks such as `FutureDatetime`, for values that passed them."""
        if not self._has_key("now_op"):
            return self
        core = map_schemas(self._core, lambda it: {k: v for k, v in it.items() if k != "now_op"})
        twin = copy.copy(self)
        # Without the flag, pydantic would take each model's own validator in place of this schema.
        twin._validate = SchemaValidator(core, CORE_CONFIG, _use_prebuilt=False).validate_json
        return twin

    @cached_property
    def _has_decimal(self) -> bool:
        return self._has_key("type", "decimal")

    def _has_key(self, key: str, value: str | None = None) -> bool:
        found: list[dict[str, Any]] = []
        map_schemas(self._core, lambda it: found.append(it) or it)  # type: ignore[func-returns-value]
        return any(key in it and value in (None, it[key]) for it in found)

    def encode(self, value: Any, what: str) -> bytes:
        """Return the value as JSON text. Raises `InvalidPayload` if it would not come back."""
        kind = type(value)
        try:
            if kind in self._direct and (kind is not int or abs(value) < _LONGEST_INT):
                if kind is float and not isfinite(value):
                    require_storable(value)
                return _within_limit(to_json(value), what)
            if self._untyped:
                require_native(value)
                data = _within_limit(to_json(value), what)
                self._read(data)
                return data
            return self._write(value, what)
        except PayloadTooLarge:
            raise
        except Exception as error:  # serializers and validators are users' code
            failure = error
        if not _follows_first_semantics() and (rescued := self._rescue(value, what)) is not None:
            return rescued
        raise InvalidPayload(_diagnose(value, failure).explain(what))

    def decode(self, data: bytes, what: str) -> Any:
        """Return the value in the JSON text. Raises `InvalidPayload` if it does not fit."""
        try:
            if type(data) is Encoded and data.traits:
                value = self._parse_with(data, from_json(data.traits))
            else:
                value = self._parse(data)
        except Misfit as misfit:
            refusal = InvalidPayload(self._misfit(misfit).explain(what))
            refusal._problems = misfit.problems()
            raise refusal from None
        except Exception as error:
            remedy = "" if type(error) is LookupError else ": check its validators"
            if type(error) is Moved:
                remedy = ": keep the old order, and add to its end"
            refusal = InvalidPayload(
                f"{what} could not be read as {self._name} ({brief(error)}){remedy}"
            )
            refusal._problems = (((), brief(error)),)
            raise refusal from error
        is_suspect = self._has_decimal and not _follows_first_semantics()
        if is_suspect and (number := rounded_decimal(data, value)):
            reason = "Input should be in quotes, since a JSON number this long is rounded"
            refusal = InvalidPayload(
                f'{what} does not fit {self._name} ({reason}): send "{number}"'
            )
            refusal._problems = (((), reason),)
            raise refusal
        return value

    def schema(self) -> dict[str, Any]:
        """Return a JSON Schema that accepts whatever `decode` does.

        It is shared: do not change it.
        """
        return self._schema

    @cached_property
    def written_schema(self) -> dict[str, Any]:
        """Return the JSON Schema of what `encode` writes, by which results are typed."""
        return schemas.written_shape_of(self._adapter)

    def fits_schema(self, data: bytes) -> bool:
        """Return whether a server that has this type's schema accepts the text.

        No validator is run.
        """
        return self._check.accepts(data)

    @cached_property
    def _shape(self) -> dict[str, Any]:
        return schemas.shape_of(self._adapter)

    @cached_property
    def _schema(self) -> dict[str, Any]:
        return schemas.with_rules(self._shape, self._core)

    @cached_property
    def _check(self) -> SchemaCheck:
        return SchemaCheck(self._schema)

    @cached_property
    def _reader(self) -> unvalidated.Reader:
        return unvalidated.Reader(self._core)

    def lacks(self, path: str) -> bool:
        """Return whether this type has no field at this dotted path, by name or by alias."""
        names = path.split(".")
        return schemas.lacks_path(self._shape, names) and schemas.lacks_path(
            schemas.shape_of(self._adapter, by_alias=False), names
        )

    def hides(self, path: str) -> bool:
        """Return whether a dotted path enters a list, or names a field that JSON has by alias."""
        shapes = self._shape, schemas.written_shape_of(self._adapter)
        return all(schemas.lacks_path(it, path.split("."), lists=False) for it in shapes)

    def _write(self, value: Any, what: str, *, is_result: bool = False) -> bytes:
        flaws: dict[bytes, Flaw] = {}
        for spelling in _SPELLINGS:
            dump = partial(self._dump, round_trip=True, warnings=False, **spelling)
            data = tried = _within_limit(dump(value), what)
            if tried in flaws:
                continue
            try:
                found = Comparison(value, self._read(data), is_result=is_result)
                if found.has_set:
                    data = dump(with_sorted_sets(value))
                    found = Comparison(value, self._read(data), is_result=is_result)
            except Flaw as flaw:
                flaws[tried] = flaw
                continue
            if found.loss is not None and not _follows_first_semantics():
                raise found.loss
            return _with_traits(data, found.traits, what)
        raise next(iter(flaws.values()))

    def _rescue(self, value: Any, what: str) -> bytes | None:
        """Encode a value that does not come back from validation as it is, if there is a way."""
        ways = [self._write_unvalidated]
        if self._is_result:
            try:
                value = coerced(value, self._validator.validate_python)
            except Exception:  # the first failure is the one to report
                return None
            ways.append(partial(self._write, is_result=True))
        for write in ways:
            try:
                return write(value, what)
            except PayloadTooLarge:
                raise
            except Exception:
                continue
        return None

    def _write_unvalidated(self, value: Any, what: str) -> bytes:
        def dump(held: Any) -> bytes:
            return self._dump(
                with_sorted_sets(held), round_trip=True, warnings=False, by_alias=True
            )

        data, places = unvalidated.write(value, dump, literals=self._is_result)
        if not places or not self._takes_traits:
            raise Flaw("has no part that needs no validation")
        traits: Traits = {"unvalidated": places}
        try:
            back = self._read_unvalidated(data, traits)
        except ValueError:
            back = self._read_unvalidated(data, traits := {**traits, "anywhere": True})
        found = Comparison(value, back, is_result=self._is_result)
        if found.loss is not None:
            raise found.loss
        return _with_traits(_within_limit(data, what), traits | found.traits, what)

    def _read_unvalidated(self, data: bytes, traits: Traits) -> Any:
        return self._reader.read(
            data, traits["unvalidated"], is_result=self._is_result, anywhere="anywhere" in traits
        )

    @property
    def _takes_traits(self) -> bool:
        """Return whether traits apply. They do not if an untyped reader asks for plain JSON."""
        return self._is_result or not self._untyped

    def _parse_with(self, data: bytes, traits: Traits) -> Any:
        if not self._takes_traits or _follows_first_semantics():
            try:
                return self._parse(data)
            except Misfit:
                if "unvalidated" not in traits:  # else no worker of 0.1.0 can have read it
                    raise
        if "unvalidated" in traits:
            with suppress(ValueError):  # the reader has another type than the writer had
                value = self._read_unvalidated(data, traits)
                return restore(value, traits, is_result=self._is_result)
        return restore(self._parse(data), traits, is_result=self._is_result)

    def _read(self, data: bytes) -> Any:
        try:
            return self._parse(data)
        except Misfit as misfit:
            raise self._misfit(misfit) from None

    def _parse(self, data: bytes) -> Any:
        try:
            return self._validate(data, strict=True, by_alias=True, by_name=True)
        except ValidationError as error:
            strict = error
        return read_laxly(self._validate, self._check, data, strict)

    def _misfit(self, misfit: Misfit) -> Flaw:
        remedy = "correct the value or the annotation"
        if not misfit.errors:
            return Flaw(f"does not fit {self._name} ({misfit.count:,} problems): {remedy}")
        first = misfit.errors[0]
        reason = first["msg"][:200]
        if first["type"] == "recursion_loop" or "recursion limit" in reason:
            return Flaw(TOO_DEEP)
        if first["type"] == "json_invalid":
            return Flaw(f"is not readable JSON ({reason}): send UTF-8 JSON text")
        if first["type"] != "missing":
            reason += f"; got {type_name(first['input'])}"
        if len(misfit.errors) > 1:
            reason += f"; {len(misfit.errors) - 1} more problems"
        return Flaw(f"does not fit {self._name} ({reason}): {remedy}", first["loc"])


def brief(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0][:200]


def _diagnose(value: Any, error: Exception) -> Flaw:
    """Return the root cause: pydantic turns NaN into null, and says not where a bad string is."""
    if inspect.isawaitable(value):
        return Flaw("is a call that was never awaited: put `await` before it")
    try:
        require_storable(value)
    except Flaw as flaw:
        return flaw
    except (AttributeError, RecursionError):
        pass
    if isinstance(error, Flaw):
        return error
    remedy = "use a value of the annotated type"
    if "utf-8" in str(error):
        remedy = "set ser_json_bytes and val_json_bytes to 'base64' in the model's config"
    return Flaw(f"cannot be written as JSON ({brief(error)}): {remedy}")


def _follows_first_semantics() -> bool:
    """Return whether this is the code of a run that 0.1.0 opened, whose replay must not change.

    It is given values without their traits, and the same values are refused to it as were then.
    """
    instance = getattr(_get_running_loop(), "host", None)
    return getattr(instance, "semantics", 2) < 2


def _with_traits(data: bytes, traits: Traits, what: str) -> bytes:
    if not traits:
        return data
    text = to_json(traits)
    if len(data) + len(text) > MAX_PAYLOAD_BYTES and _follows_first_semantics():
        return data
    encoded = Encoded(_within_limit(data, what, len(text)))
    encoded.traits = text.decode()
    return encoded


def _within_limit(data: bytes, what: str, beside: int = 0) -> bytes:
    if (size := len(data) + beside) > MAX_PAYLOAD_BYTES:
        raise PayloadTooLarge(
            f"{what} is {size:,} bytes, over the limit of {MAX_PAYLOAD_BYTES:,}: "
            "store it elsewhere and pass a reference, or raise RETOMA_MAX_PAYLOAD_BYTES"
        )
    return data


@lru_cache(maxsize=4096)
def _cached_codec(annotation: Any, spelling: str) -> Codec:
    return Codec(annotation)


def codec_for(annotation: Any = Any) -> Codec:
    """Return the codec of an annotation.

    `inspect.Parameter.empty` means `Any`, and None means None.
    """
    if annotation is inspect.Parameter.empty:
        annotation = Any
    elif annotation is None or annotation is typing.NoReturn or annotation is typing.Never:
        annotation = type(None)
    try:
        # `A | B` equals `B | A` and may decode otherwise, so the spelling is part of the key.
        return _cached_codec(annotation, "" if isinstance(annotation, type) else repr(annotation))
    except TypeError:  # unhashable metadata
        return Codec(annotation)


def encode_loose(value: Any, what: str) -> bytes:
    """Encode by runtime type, for a caller who does not have the receiver's annotation."""
    if type(value) is bytes:
        return codec_for(bytes).encode(value, what)
    if type(value) in _SCALARS:
        return codec_for(Any).encode(value, what)
    try:
        plain, traits = _plain(value, what, 0)
    except Flaw as flaw:
        raise InvalidPayload(flaw.explain(what)) from None
    return _with_traits(codec_for(Any).encode(plain, what), traits, what)


def _plain(value: Any, what: str, depth: int) -> tuple[Any, Traits]:
    """Return a value as plain JSON, and its traits."""
    if type(value) in _SCALARS:
        return value, {}
    if isinstance(value, bytes | bytearray):
        raise Flaw("is bytes, whose encoding depends on the receiver's type: pass that type")
    if not isinstance(value, dict | list | tuple | deque | set | frozenset):
        data = codec_for(type(value)).encode(value, f"{type_name(value)} in {what}")
        return from_json(data), from_json(data.traits) if isinstance(data, Encoded) else {}
    if depth >= MAX_DEPTH:
        raise Flaw(TOO_DEEP)
    parts, traits = {}, container_traits(value)
    for index, (key, item) in enumerate(parts_of(value)):
        name, of_key = _plain(key, what, depth + 1)
        if isinstance(name, dict | list):
            raise Flaw(f"has keys of type {type_name(key)}: use text or numbers")
        try:
            part, of_item = _plain(item, what, depth + 1)
        except Flaw as flaw:
            raise flaw.within(key) from None
        parts[name if type(name) is str else to_json(name).decode()] = part
        if of_key:
            traits.setdefault("keys", {})[str(index)] = of_key
        if of_item and isinstance(value, set | frozenset):
            traits.setdefault("members", {})[member_key(item)] = of_item
        elif of_item:
            branch, step = ("in", key) if type(key) is str else ("at", str(index))
            traits.setdefault(branch, {})[step] = of_item
    if len(parts) != len(value):
        raise Flaw("has keys that are the same once written as text: use keys of one type")
    if isinstance(value, dict):
        return parts, traits
    if isinstance(value, set | frozenset):
        traits = {"members": dict(sorted(traits["members"].items()))} if traits else {}
        return sorted(parts.values(), key=lambda part: codec_for(Any).encode(part, what)), traits
    return list(parts.values()), traits
