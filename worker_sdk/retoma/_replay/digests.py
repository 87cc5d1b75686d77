"""Computes the digest that stands for a command's arguments in its history and idempotency key."""

from collections.abc import Sequence
from hashlib import blake2b

from retoma._payloads.signature import Call, name_of
from retoma._payloads.splicing import shared_bytes
from retoma._payloads.wire import pack, write
from retoma._shared.protocol import PREVIEW_CUT
from retoma.v1.history_pb2 import Arguments, Event

_PREVIEW_BYTES = 120
# A call with more arguments than this has them from `*args`, and they have no names.
_MOST_NAMES = 64


def digest_of(data: bytes) -> bytes:
    return blake2b(data, digest_size=8).digest()


class GrowingDigest:
    """Computes `digest_of` of texts that begin as the last one did, by hashing only the rest."""

    __slots__ = ("_hashed", "_last", "_state")

    def __init__(self) -> None:
        # `_state` has taken in this many bytes of the last text.
        self._last, self._hashed, self._state = b"", 0, blake2b(digest_size=8)

    def of(self, data: bytes) -> bytes:
        shared = shared_bytes(self._last, data, min(len(self._last), len(data)), from_end=False)
        if shared < self._hashed:
            self._hashed, self._state = 0, blake2b(digest_size=8)
        view = memoryview(data)
        self._state.update(view[self._hashed : shared])
        self._last, self._hashed, whole = data, shared, self._state.copy()
        whole.update(view[shared:])
        return whole.digest()


def preview_of(joined: bytes) -> str:
    text = joined[:_PREVIEW_BYTES].decode(errors="ignore")
    return text + PREVIEW_CUT if len(joined) > _PREVIEW_BYTES else text


def packed(arguments: list[bytes]) -> bytes:
    """Serialize a command's arguments, with what a call has beside them."""
    if not isinstance(arguments, Call):
        return pack(arguments)
    if not arguments.defaults and not arguments.owner:
        return pack(arguments, arguments.origin)
    more = Arguments(owner=arguments.owner)
    for data in arguments.defaults:
        write(more.defaults.add(), data)
    # Two serialized messages, one after the other, read as their union.
    return pack(arguments, arguments.origin) + more.SerializeToString()


class Orders:
    """Remembers the order in which a history first had each function's parameters.

    Digests keep to it, so that reordering the parameters changes no idempotency key.
    """

    __slots__ = ("_known",)

    def __init__(self) -> None:
        self._known: dict[tuple[int, str], list[list[str]]] = {}

    def learn(self, command: Event) -> None:
        orders = self._known.setdefault((command.kind, command.name), [])
        if (order := command.parameters[:]) not in orders:
            orders.append(order)

    def arrange(self, kind: int, name: str, call: Call) -> tuple[Sequence[bytes], list[str]]:
        """Return the arguments in their first order, and their names if that order is new."""
        if not call or len(call) > _MOST_NAMES:
            return call, []
        given = [name_of(data) or str(index) for index, data in enumerate(call)]
        for order in self._known.get((kind, name), ()):
            if order == given:
                return call, []
            # The old code's arguments ended with the last one that the call itself gave.
            if order[-1] in given and order[-1] not in call.implied:
                values = dict(zip(given, call, strict=True))
                values |= {name_of(data): data for data in call.defaults}
                if set(given).difference(call.implied) <= set(order) <= values.keys():
                    return [values[each] for each in order], []
        return call, given
