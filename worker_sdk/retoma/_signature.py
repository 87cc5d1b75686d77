"""A function's arguments and result as payloads."""

import inspect
import typing
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

from retoma._errors import InvalidPayload
from retoma._payloads import Codec, brief, codec_for


class _Parameter(NamedTuple):
    name: str
    codec: Codec
    what: str
    default: Any
    keyword_only: bool


class _Shape(NamedTuple):
    signature: inspect.Signature
    fixed: list[_Parameter]
    rest: _Parameter | None
    fewest: int
    positional: int
    result: Codec


class Signature:
    """A function's arguments as a list of payloads, in the order of its parameters.

    Annotations are resolved at first use, so they may name types defined further down the module.
    """

    def __init__(self, fn: Callable[..., Any], name: str) -> None:
        self._fn = fn
        self._name = name

    @cached_property
    def result(self) -> Codec:
        return self._shape.result

    @property
    def variadic(self) -> bool:
        """Whether the last of `parameters()` is `*args`, and so may repeat."""
        return self._shape.rest is not None

    def parameters(self) -> list[tuple[str, dict[str, Any], bool]]:
        """Each parameter's name, its schema, and whether a list of payloads must reach it."""
        shape = self._shape
        listed = shape.fixed + ([shape.rest] if shape.rest else [])
        return [(p.name, p.codec.schema(), i < shape.fewest) for i, p in enumerate(listed)]

    def encode_args(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[bytes]:
        shape = self._shape
        if kwargs or not shape.fewest <= len(args) <= shape.positional:
            args = self._bind(args, kwargs)
        slots = shape.fixed if len(args) <= len(shape.fixed) else self._slots(len(args))
        encoded = []
        for index, value in enumerate(args):
            parameter = slots[index]
            encoded.append(parameter.codec.encode(value, parameter.what))
        return encoded

    def decode_args(self, payloads: typing.Sequence[bytes]) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs = [], {}
        slots = self._slots(len(payloads))
        for index, data in enumerate(payloads):
            parameter = slots[index]
            value = parameter.codec.decode(data, parameter.what)
            if parameter.keyword_only:
                kwargs[parameter.name] = value
            else:
                args.append(value)
        return args, kwargs

    def _slots(self, count: int) -> list[_Parameter]:
        shape = self._shape
        if count < shape.fewest:
            raise self._bad_call(f"missing a required argument: {shape.fixed[count].name!r}")
        if count <= len(shape.fixed):
            return shape.fixed
        if shape.rest is None:
            raise self._bad_call(f"too many arguments ({count})")
        return shape.fixed + [shape.rest] * (count - len(shape.fixed))

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        shape = self._shape
        try:
            given = shape.signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise self._bad_call(str(error)[:200]) from None
        count = max((i + 1 for i, p in enumerate(shape.fixed) if p.name in given), default=0)
        rest = given.get(shape.rest.name, ()) if shape.rest else ()
        return (*(given.get(p.name, p.default) for p in shape.fixed[:count]), *rest)

    def _bad_call(self, problem: str) -> InvalidPayload:
        names = ", ".join(self._shape.signature.parameters)
        return InvalidPayload(f"{self._name}({names}) cannot take this call: {problem}")

    @cached_property
    def _shape(self) -> _Shape:
        signature, hints = self._resolve()
        fixed: list[_Parameter] = []
        rest = None
        for name, declared in signature.parameters.items():
            if declared.kind is declared.VAR_KEYWORD:
                raise InvalidPayload(
                    f"{self._name} takes **{name}, which has no fixed order: "
                    "name each parameter, or take one dict"
                )
            if rest is not None:
                raise InvalidPayload(
                    f"{self._name} takes {name!r} after *{rest.name}, so its place in a list of "
                    f"arguments is unknown: move it before *{rest.name}"
                )
            what = f"argument {name!r} of {self._name}"
            codec = _codec_of(hints.get(name, Any), what)
            keyword_only = declared.kind is declared.KEYWORD_ONLY
            parameter = _Parameter(name, codec, what, declared.default, keyword_only)
            if declared.kind is declared.VAR_POSITIONAL:
                rest = parameter
            else:
                fixed.append(parameter)
        required = [i + 1 for i, p in enumerate(fixed) if p.default is signature.empty]
        positional = sum(not p.keyword_only for p in fixed)
        result = _codec_of(hints.get("return", Any), f"the result of {self._name}")
        return _Shape(signature, fixed, rest, max(required, default=0), positional, result)

    def _resolve(self) -> tuple[inspect.Signature, dict[str, Any]]:
        target: Any = self._fn
        while isinstance(target, partial):
            target = target.func
        if not inspect.isroutine(target):
            target = target.__call__
        try:
            return inspect.signature(self._fn), typing.get_type_hints(target, include_extras=True)
        except Exception as error:
            raise InvalidPayload(
                f"the annotations of {self._name} cannot be resolved ({brief(error)}): define or "
                "import each type at the top level of its module, outside `if TYPE_CHECKING`"
            ) from None


def _codec_of(annotation: Any, what: str) -> Codec:
    try:
        return codec_for(annotation)
    except InvalidPayload as error:
        raise InvalidPayload(f"{what}: {error}") from None
