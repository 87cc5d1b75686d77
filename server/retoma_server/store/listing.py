"""A run as lists show it."""

from typing import NamedTuple

from retoma.v1.storage_pb2 import RunState


class Listed(NamedTuple):
    key: bytes
    state: RunState
    labels: dict[str, str]
