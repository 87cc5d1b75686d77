"""Keeps what an instance saw and did, so that a second instance can be checked against it."""

from collections.abc import Sequence
from typing import Any

from retoma._payloads import wire
from retoma._payloads.signature import name_of
from retoma._replay.differences import as_document
from retoma.v1.history_pb2 import KIND_CANCEL, KIND_COMPLETE, Event, Kind, Record

# Values are kept only to say where they differ. Past this many bytes, digests must do.
_ROOM = 4 * 1024 * 1024


class Transcript(list[Record]):
    """Lists records like those of a history, whose commands also hold their values."""

    _used = 0

    def add_input(self, event: Event, cleanup: float) -> None:
        events = self[-1].events
        events.append(event)
        if event.kind == KIND_CANCEL:
            events[-1].seconds = cleanup

    def add_command(self, kind: "Kind.ValueType", values: Sequence[bytes], **fields: Any) -> None:
        event = self[-1].events.add(kind=kind, **fields)
        if values and self._used + (size := sum(map(len, values))) <= _ROOM:
            self._used += size
            wire.set_text(event.payload, document_of(kind, values).decode())


def document_of(kind: "Kind.ValueType", values: Sequence[bytes]) -> bytes:
    """Write a command's values as a JSON object, whose keys name them in messages."""
    if kind == KIND_COMPLETE:
        return as_document(["result"], values)
    names = [name_of(data) or f"argument {n}" for n, data in enumerate(values, 1)]
    return as_document(names, values)
