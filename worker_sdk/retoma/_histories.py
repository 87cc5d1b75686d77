"""Histories outside a worker: read from a server, kept in files, and checked against code."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf import json_format

from retoma._client.connection import Connection
from retoma._errors import InvalidArgument
from retoma._replay.instance import Instance
from retoma._replay.loop import WorkflowFault
from retoma._workflows import Workflow
from retoma.v1.history_pb2 import KIND_CREATED, Record, Start
from retoma.v1.run_service_pb2 import HistoryRequest

FORMAT = "retoma-history"
VERSION = 1


@dataclass(frozen=True)
class History:
    """A run's records since it began, or last continued as new."""

    execution: bytes
    records: list[Record]

    @property
    def start(self) -> Start:
        return self.records[0].events[0].start


async def fetch(connection: Connection, run_id: str) -> History:
    records: list[Record] = []
    request = HistoryRequest(id=run_id)
    while True:
        page = await connection.call("History", request)
        for record in page.records:
            if _begins(record):
                records.clear()  # it continued as new between two pages
            records.append(record)
        if not page.more:
            return History(bytes.fromhex(page.execution), records)
        request.start = page.next


def dumps(history: History) -> str:
    """ASCII, with a record on each line, so that it survives pipes and diffs well."""
    head = {"format": FORMAT, "version": VERSION, "execution": history.execution.hex()}
    records = ",\n".join(
        json.dumps(json_format.MessageToDict(record, preserving_proto_field_name=True))
        for record in history.records
    )
    return f'{json.dumps(head)[:-1]}, "records": [\n{records}\n]}}\n'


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
        history = History(bytes.fromhex(document["execution"]), records)
    except (json_format.ParseError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise refuse(f"is damaged ({type(error).__name__}: {error!s:.200})") from None
    turns = [record.turn for record in records if record.turn]
    if not records or not _begins(records[0]) or turns != list(range(1, len(turns) + 1)):
        raise refuse("is damaged (some of its records are missing)")
    return history


def mismatch(history: History, workflow: Workflow[..., Any]) -> str | None:
    """Why this code would block the run, if it would. No activity or step is run."""
    instance = None
    try:
        instance = Instance(workflow, history.execution, history.start)
        for record in history.records:
            instance.replay(record)
    except WorkflowFault as fault:
        return fault.message
    finally:
        if instance is not None:
            instance.close()
    return None


def _begins(record: Record) -> bool:
    return bool(record.events) and record.events[0].kind == KIND_CREATED
