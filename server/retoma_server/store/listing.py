"""Defines the form in which a store returns a run for a list."""

from typing import NamedTuple

from retoma.v1.storage_pb2 import RunState


class Listed(NamedTuple):
    """Holds a run's key, header and labels, without any of its other rows."""

    key: bytes
    state: RunState
    labels: dict[str, str]
