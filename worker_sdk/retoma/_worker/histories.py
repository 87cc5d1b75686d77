"""Reads histories from a server, keeps them in files, and checks them against code."""

import json
import os
from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from typing import Any

from google.protobuf import json_format
from google.protobuf.message import Message

from retoma._authoring.workflows import Workflow
from retoma._client.connection import Connection
from retoma._shared.errors import InvalidArgument
from retoma._worker.registry import Registry
from retoma._worker.rehearsal import Findings, rehearse
from retoma.v1.history_pb2 import KIND_CREATED, KIND_WARNING, Arguments, Event, Record, Start
from retoma.v1.run_service_pb2 import HistoryRequest

FORMAT = "retoma-history"
VERSION = 2

# The last field of each message that format 1 has. A history without later ones is written in it.
_FORMAT_1 = {
    "Record": 3,
    "Event": 22,
    "Start": 15,
    "Fork": 4,
    "Payload": 3,
    "Options": 15,
    "Failure": 8,
    "RetryPolicy": 6,
}


@dataclass(frozen=True)
class History:
    """Holds a run's records since it began, or last continued as new."""

    execution: bytes
    records: list[Record]
    # Of an open run: inputs that its code has not seen, and its pending activities' arguments.
    inbox: list[Event] = field(default_factory=list)
    arguments: dict[int, Arguments] = field(default_factory=dict)

    @property
    def start(self) -> Start:
        return self.records[0].events[0].start


async def fetch(connection: Connection, run_id: str) -> History:
    records: list[Record] = []
    request = HistoryRequest(id=run_id, outstanding=True)
    while True:
        page = await connection.call("History", request)
        for record in page.records:
            if _begins(record):
                records.clear()  # it continued as new between two pages
            records.append(record)
        if not page.more:
            return History(
                bytes.fromhex(page.execution), records, page.inbox[:], {**page.arguments}
            )
        request.start = page.next


def dumps(history: History) -> str:
    """Write a history as ASCII with a record on each line, which survives pipes and diffs well."""
    outstanding: dict[str, Any] = {}
    if history.inbox:
        outstanding["inbox"] = list(map(_as_dict, history.inbox))
    if history.arguments:
        outstanding["arguments"] = {n: _as_dict(it) for n, it in sorted(history.arguments.items())}
    version = VERSION if outstanding or not all(map(_fits_format_1, history.records)) else 1
    head = {"format": FORMAT, "version": version, "execution": history.execution.hex()}
    records = ",\n".join(json.dumps(_as_dict(record)) for record in history.records)
    rest = "".join(f',\n"{name}": {json.dumps(part)}' for name, part in outstanding.items())
    return f'{json.dumps(head)[:-1]}, "records": [\n{records}\n]{rest}}}\n'


def read(path: str | os.PathLike[str]) -> History:
    def refuse(problem: str, remedy: str = "write it with `retoma export ID`") -> InvalidArgument:
        return InvalidArgument(f"{path} {problem}: {remedy}")

    try:
        # Given bytes, `json` tells UTF-8, UTF-16 and UTF-32 apart, with or without a BOM.
        document = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise refuse(f"cannot be read ({error.strerror})", "name an exported history") from None
    except (ValueError, RecursionError) as error:
        raise refuse(f"is not JSON ({error})") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise refuse("is not a Retoma history")
    if type(version := document.get("version")) is int and version > VERSION:
        raise refuse(f"has format version {version}, and this knows {VERSION}", "upgrade Retoma")
    try:
        records = [json_format.ParseDict(each, Record()) for each in document["records"]]
        inbox = [json_format.ParseDict(each, Event()) for each in document.get("inbox", ())]
        pending = document.get("arguments", {}).items()
        arguments = {int(step): json_format.ParseDict(each, Arguments()) for step, each in pending}
        history = History(bytes.fromhex(document["execution"]), records, inbox, arguments)
    except (json_format.ParseError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise refuse(f"is damaged ({type(error).__name__}: {error!s:.200})") from None
    turns = [record.turn for record in records if record.turn]
    if not records or not _begins(records[0]) or turns != list(range(1, len(turns) + 1)):
        raise refuse("is damaged (some of its records are missing)")
    return history


def check(history: History, workflow: Workflow[..., Any], registry: Registry | None) -> Findings:
    """Find what this code would do to the run. `registry` has the app's activities."""
    parts = history.records, history.inbox, history.arguments
    return rehearse(history.execution, *parts, workflow, registry)


def mismatch(history: History, workflow: Workflow[..., Any]) -> str | None:
    """Return why this code would block the run, if it would. No activity or step is run."""
    return check(history, workflow, None).problem


def _as_dict(message: Message) -> dict[str, Any]:
    return json_format.MessageToDict(message, preserving_proto_field_name=True)


def _fits_format_1(message: Message) -> bool:
    if isinstance(message, Event) and message.kind == KIND_WARNING:
        return False
    last = _FORMAT_1.get(message.DESCRIPTOR.name, inf)
    for described, value in message.ListFields():
        inner = described.message_type
        if described.number > last:
            return False
        if inner is None or inner.name not in _FORMAT_1:
            continue
        if not all(map(_fits_format_1, [value] if isinstance(value, Message) else value)):
            return False
    return True


def _begins(record: Record) -> bool:
    return bool(record.events) and record.events[0].kind == KIND_CREATED
