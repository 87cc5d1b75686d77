"""Turns a function's arguments and result into payloads, and back."""

import inspect
import typing
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property, partial
from itertools import takewhile
from typing import Any, NamedTuple

from retoma._payloads.codec import Codec, brief, codec_for
from retoma._payloads.encoded import Encoded, as_encoded
from retoma._shared.errors import InvalidPayload
from retoma.v1.history_pb2 import CHECK_TYPE


class Parameter(NamedTuple):
    """Describes one parameter of a function, with the codec for its arguments."""

    name: str
    codec: Codec
    what: str
    default: Any
    keyword_only: bool
    # The name that its arguments carry. Empty if it is `*args`.
    label: str
    # No caller can spell its name, so it takes an argument of any name that is in its place.
    positional_only: bool
    # None if it has no default, or one that is no payload, such as a sentinel.
    encoded_default: Encoded | None

    def decode(self, data: bytes) -> Any:
        """Decode an argument that a typed call has checked already."""
        return self.codec.timeless.decode(data, self.what)


class Call(list[bytes]):
    """Holds the encoded arguments of one call, in the order of the caller's parameters."""

    # The defaults of the parameters that were left out. They are no part of a digest.
    defaults: Sequence[bytes] = ()
    # The arguments that are only defaults, which fill a gap before a later argument.
    implied: Collection[str] = ()
    # Which function the caller means: see `_replay.origins`.
    origin = ""
    # The class on which an inherited method was called.
    owner = ""


class _Shape(NamedTuple):
    """Holds a function's parameters and result, once its annotations are resolved."""

    signature: inspect.Signature
    fixed: list[Parameter]
    rest: Parameter | None
    by_name: dict[str, Parameter]
    fewest: int
    positional: int
    result: Codec


def name_of(data: bytes) -> str:
    """Return the parameter that an argument was given for, if that is known."""
    return data.name if isinstance(data, Encoded) else ""


class Signature:
    """Maps a function's arguments to a list of payloads, each with the name of its parameter.

    Annotations are resolved at first use, so they may name types defined further down the module.
    The `self` of a `method` is no argument.
    """

    def __init__(self, fn: Callable[..., Any], name: str, *, method: bool = False) -> None:
        self._fn = fn
        self._name = name
        self._method = method
        self._is_decorated = hasattr(fn, "__wrapped__")

    @cached_property
    def result(self) -> Codec:
        return self._shape.result.for_results

    @property
    def variadic(self) -> bool:
        """Return whether the last of `parameters()` is `*args`, and so may repeat."""
        return self._shape.rest is not None

    def parameters(self) -> list[tuple[str, dict[str, Any], bool]]:
        """List each parameter's name, its schema, and whether a list of payloads must reach it."""
        shape = self._shape
        listed = shape.fixed + ([shape.rest] if shape.rest else [])
        return [(p.name, p.codec.schema(), i < shape.fewest) for i, p in enumerate(listed)]

    def encode_args(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        shape = self._shape
        call, by_position = Call(), len(args)
        if kwargs or not shape.fewest <= len(args) <= shape.positional:
            args, call.implied = self._bind(args, kwargs)
        slots = shape.fixed if len(args) <= len(shape.fixed) else self._slots(len(args))
        for index, value in enumerate(args):
            parameter = slots[index]
            data = as_encoded(parameter.codec.encode(value, parameter.what))
            data.name, data.checked = parameter.label, CHECK_TYPE
            if index >= by_position:
                data.by_keyword = True
            call.append(data)
        if len(args) < len(slots):
            call.defaults = [p.encoded_default for p in slots[len(args) :] if p.encoded_default]
        return call

    def decode_args(
        self,
        payloads: Sequence[bytes],
        defaults: Iterable[bytes] = (),
        *,
        from_stub: bool = False,
        read: Callable[[Parameter, bytes], Any] = Parameter.decode,
    ) -> tuple[list[Any], dict[str, Any]]:
        """Turn payloads, and the defaults that the caller relied on, into a call's arguments."""
        slots = self.assign(payloads, from_stub=from_stub)
        values = list(map(read, slots, payloads))
        return self.arrange(payloads, slots, values, {name_of(data): data for data in defaults})

    def assign(self, payloads: Sequence[bytes], *, from_stub: bool = False) -> list[Parameter]:
        """Find each payload's parameter: by name if it has one, and otherwise by position.

        A stub may spell the names in its own way, so its unknown names go by position too.
        """
        shape = self._shape
        fixed = shape.fixed
        slots: list[Parameter] = []
        for index, data in enumerate(payloads):
            name, placed = name_of(data), fixed[index] if index < len(fixed) else shape.rest
            if (parameter := shape.by_name.get(name)) is None:
                if name and not from_stub and (placed is None or not placed.positional_only):
                    raise self._bad_call(f"it has no parameter {name!r}")
                if (parameter := placed) is None:
                    raise self._bad_call(f"too many arguments ({len(payloads)})")
            if parameter is not shape.rest and any(parameter is slot for slot in slots):
                raise self._bad_call(f"two of its arguments are for {parameter.name!r}")
            slots.append(parameter)
        return slots

    def left_out(self, slots: Sequence[Parameter]) -> list[Parameter]:
        """Return the parameters that are not among `slots`."""
        given = {slot.name for slot in slots}
        return [parameter for parameter in self._shape.fixed if parameter.name not in given]

    def arrange(
        self,
        payloads: Sequence[bytes],
        slots: Sequence[Parameter],
        values: Sequence[Any],
        defaults: dict[str, bytes],
    ) -> tuple[list[Any], dict[str, Any]]:
        """Put each value where the function takes it. `defaults` override the function's own."""
        shape = self._shape
        # A decorator may look for an argument among the keywords.
        keywords = self._is_decorated and {
            slot.name
            for slot, data in zip(slots, payloads, strict=True)
            if isinstance(data, Encoded) and data.by_keyword and not slot.positional_only
        }
        if not keywords and slots == shape.fixed and len(slots) == shape.positional:
            return list(values), {}
        pairs = list(zip(slots, values, strict=True))
        given = {slot.name: value for slot, value in pairs if slot is not shape.rest}
        rest = [value for slot, value in pairs if slot is shape.rest]
        for parameter in self.left_out(slots):
            data = defaults.get(parameter.name)
            if data is not None and data != parameter.encoded_default:
                given[parameter.name] = None if data == b"null" else parameter.decode(data)
            elif parameter.default is inspect.Parameter.empty:
                raise self._bad_call(f"missing a required argument: {parameter.name!r}")
        positional = shape.fixed[: shape.positional]
        if keywords and not rest:
            positional = list(takewhile(lambda it: it.name not in keywords, positional))
        while positional and not rest and positional[-1].name not in given:
            positional.pop()
        args = [given.pop(parameter.name, parameter.default) for parameter in positional]
        return args + rest, given

    def in_full(self, args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the arguments by position and with their defaults.

        A limit's functions may then name them as they like.
        """
        bound = self._shape.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.args, bound.kwargs

    def _slots(self, count: int) -> list[Parameter]:
        shape = self._shape
        assert shape.rest is not None
        return shape.fixed + [shape.rest] * (count - len(shape.fixed))

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, list[str]]:
        """Return the values in the parameters' order, and the names of those that fill gaps."""
        shape = self._shape
        try:
            given = shape.signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise self._bad_call(str(error)[:200]) from None
        count = max((i + 1 for i, p in enumerate(shape.fixed) if p.name in given), default=0)
        rest = given.get(shape.rest.name, ()) if shape.rest else ()
        listed = shape.fixed[:count]
        values = (*(given.get(p.name, p.default) for p in listed), *rest)
        return values, [p.name for p in listed if p.name not in given]

    def _bad_call(self, problem: str) -> InvalidPayload:
        names = ", ".join(self._shape.signature.parameters)
        return InvalidPayload(f"{self._name}({names}) cannot take this call: {problem}")

    @cached_property
    def _shape(self) -> _Shape:
        signature, hints = self._resolve()
        fixed: list[Parameter] = []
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
            parameter = _parameter(declared, hints.get(name, Any), self._name)
            if declared.kind is declared.VAR_POSITIONAL:
                rest = parameter
            else:
                fixed.append(parameter)
        required = [i + 1 for i, p in enumerate(fixed) if p.default is signature.empty]
        positional = sum(not p.keyword_only for p in fixed)
        result = _codec_of(hints.get("return", Any), f"the result of {self._name}")
        by_name = {parameter.name: parameter for parameter in fixed}
        return _Shape(signature, fixed, rest, by_name, max(required, default=0), positional, result)

    def _resolve(self) -> tuple[inspect.Signature, dict[str, Any]]:
        target: Any = self._fn
        while isinstance(target, partial):
            target = target.func
        if not inspect.isroutine(target):
            target = target.__call__
        try:
            signature = inspect.signature(self._fn)
            if self._method:
                signature = signature.replace(parameters=list(signature.parameters.values())[1:])
            return signature, typing.get_type_hints(target, include_extras=True)
        except Exception as error:
            raise InvalidPayload(
                f"the annotations of {self._name} cannot be resolved ({brief(error)}): define or "
                "import each type at the top level of its module, outside `if TYPE_CHECKING`"
            ) from None


def _parameter(declared: inspect.Parameter, annotation: Any, function: str) -> Parameter:
    name, kind, default = declared.name, declared.kind, declared.default
    what = f"argument {name!r} of {function}"
    codec = _codec_of(annotation, what)
    label = "" if kind is declared.VAR_POSITIONAL else name
    by_place = kind in (declared.POSITIONAL_ONLY, declared.VAR_POSITIONAL)
    encoded = None
    if default is not declared.empty:
        try:
            # None is a common default even where the annotation does not allow it.
            encoded = as_encoded(b"null" if default is None else codec.encode(default, what))
            encoded.name = name
        except InvalidPayload:
            pass
    by_keyword = kind is declared.KEYWORD_ONLY
    return Parameter(name, codec, what, default, by_keyword, label, by_place, encoded)


def _codec_of(annotation: Any, what: str) -> Codec:
    try:
        return codec_for(annotation)
    except InvalidPayload as error:
        raise InvalidPayload(f"{what}: {error}") from None
