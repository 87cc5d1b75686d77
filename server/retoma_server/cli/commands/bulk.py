"""Implements `retoma bulk`, which lists, follows and stops bulk operations."""

from dataclasses import asdict
from typing import Annotated

from cyclopts import App, Parameter

from retoma._client.bulk import bulk_of
from retoma.v1.history_pb2 import Empty
from retoma.v1.run_service_pb2 import BulkDescription, BulkId
from retoma_server.cli.connecting import LOCAL, Connect
from retoma_server.cli.in_bulk import follow, progress_text
from retoma_server.cli.options import Json
from retoma_server.cli.output.documents import Document
from retoma_server.cli.output.json_lines import print_json, timestamp
from retoma_server.cli.output.screen import Screen, clock
from retoma_server.cli.output.terminal import note, say

Id = Annotated[str, Parameter(help="The operation's id.")]

app = App(name="bulk", help="List, follow and stop bulk operations.")


@app.command(name="list")
async def list_bulks(*, json: Json = False, connect: Connect = LOCAL) -> None:
    """List bulk operations and who asked for them, newest first."""
    found = (await connect.call("ListBulks", Empty())).bulks
    if json:
        print_json(map(_document, found))
    elif found:
        headings = ("ID", "ACTION", "PHASE", "DONE", "TOTAL", "BEGAN", "BY")
        rows = [
            (
                it.id,
                it.action,
                it.phase,
                f"{it.done:,}",
                f"{it.total:,}",
                clock(it.created_at.timestamp()),
                it.actor or "-",
            )
            for it in map(bulk_of, found)
        ]
        Screen().columns([[(heading, "bold") for heading in headings], *rows])
    else:
        note("No bulk operations.")


@app.command
async def show(id: Id, /, *, json: Json = False, connect: Connect = LOCAL) -> int:
    """Follow a bulk operation to its end. With --json, print how far it has got now."""
    if json:
        print_json(_document(await connect.call("DescribeBulk", BulkId(id=id))))
        return 0
    async with connect.client() as client:
        return await follow(client._connection, BulkId(id=id))


@app.command
async def stop(id: Id, /, *, connect: Connect = LOCAL) -> None:
    """Leave alone the runs that a bulk operation has not reached."""
    say(progress_text(await connect.call("StopBulk", BulkId(id=id))))


def _document(described: BulkDescription) -> Document:
    return asdict(bulk_of(described)) | {"created_at": timestamp(described.created_at)}
