"""Keeps a value's JSON text together with the fields that travel beside it."""

from retoma.v1.history_pb2 import CHECK_UNSPECIFIED, Check


class Encoded(bytes):
    """Holds JSON text with the other fields of its `Payload`. Plain `bytes` carries none."""

    traits = ""
    name = ""
    by_keyword = False
    checked: "Check.ValueType" = CHECK_UNSPECIFIED


def as_encoded(data: bytes) -> Encoded:
    """Return `data` in a form whose fields can be set, keeping those that it has."""
    return data if isinstance(data, Encoded) else Encoded(data)


def checked_of(data: bytes) -> "Check.ValueType":
    """Return what a value was found to fit before it was stored."""
    return data.checked if isinstance(data, Encoded) else CHECK_UNSPECIFIED
