"""Turns a command that was given filters in place of an id into a bulk operation."""

import asyncio
from dataclasses import dataclass
from secrets import token_hex
from time import monotonic
from typing import Annotated, Any

from cyclopts import Group, Parameter

from retoma._client.bulk import bulk_of
from retoma._client.connection import Connection
from retoma._shared.errors import InvalidArgument
from retoma.v1 import run_service_pb2 as service
from retoma_server.cli.connecting import Connect
from retoma_server.cli.filters import NO_FILTERS, Filters
from retoma_server.cli.output.terminal import confirmed, note, one_line, say

RunOrFilters = Annotated[str | None, Parameter(help="The run's id. Filters can take its place.")]
Yes = Annotated[bool, Parameter(alias="-y", negative=(), help="Do not ask.", show_default=False)]

_PAST = {
    "retry": "retried",
    "cancel": "cancelled",
    "terminate": "terminated",
    "delete": "deleted",
    "erase": "erased",
}
_LOOK_PAUSE, _TELL_PAUSE = 0.1, 1.0


@Parameter(name="*", group=Group("With filters", sort_key=6))
@dataclass(frozen=True, kw_only=True)
class Pace:
    """Says how a bulk operation is to go.

    Parameters
    ----------
    rate
        Runs a second. By default 100 for a retry, and otherwise 500.
    """

    yes: Yes = False
    rate: float | None = None


USUAL_PACE = Pace()


def is_one_run(id: str | None, filters: Filters) -> bool:
    if (id is None) == (filters == NO_FILTERS):
        raise InvalidArgument(
            "give a run's id or filters, such as --status failed --since 2h"
            + ", and not both" * (id is not None)
        )
    return id is not None


async def in_bulk(
    connect: Connect, action: str, filters: Filters, pace: Pace, **fields: Any
) -> int:
    """Count the runs, ask, and follow the operation to its end. Returns the exit status."""
    if pace.rate is not None and not pace.rate > 0:
        raise InvalidArgument(f"--rate is {pace.rate:g}: give runs a second, above zero")
    fields |= filters.fields() | {"action": f"ACTION_{action.upper()}", "rate": pace.rate}
    async with connect.client() as client:
        call = client._connection.call
        request = service.BulkRequest(draft=True, request_id=token_hex(12), **fields)
        draft = await call("StartBulk", request)
        id, count = service.BulkId(id=draft.id), runs_text(draft.total)
        goes_ahead = False
        try:
            note(f"{count} match{'es' * (draft.total == 1)}.")
            goes_ahead = bool(draft.total) and (
                pace.yes or await confirmed(f"{action.capitalize()} {count}?")
            )
        finally:
            if not goes_ahead:
                await call("StopBulk", id)
        if not goes_ahead:
            say("Nothing was changed.")
            return int(bool(draft.total))
        await call("ConfirmBulk", id)
        return await follow(client._connection, id)


async def follow(connection: Connection, id: service.BulkId) -> int:
    """Tell of an operation's progress until it is over. Returns 1 if it has left runs undone."""
    told_at = monotonic()
    try:
        while (
            described := await connection.call("DescribeBulk", id, forever=True)
        ).phase == service.PHASE_RUNNING:
            if monotonic() - told_at >= _TELL_PAUSE:
                told_at = monotonic()
                note(progress_text(described))
            await asyncio.sleep(_LOOK_PAUSE)
    except asyncio.CancelledError:
        note(f"It goes on in the server: `retoma bulk stop {id.id}` stops it.")
        raise
    say(progress_text(described))
    for problem in described.problems:
        note(f"  {one_line(problem)}")
    return int(bool(described.refused) or described.phase == service.PHASE_STOPPED)


def progress_text(described: service.BulkDescription) -> str:
    bulk = bulk_of(described)
    counts = {"needed nothing": bulk.skipped, "refused": bulk.refused}
    others = "".join(f", {count:,} {what}" for what, count in counts.items() if count)
    by = f" by {bulk.stopped_by}" if bulk.stopped_by else ""
    done = f"{bulk.done:,} of {runs_text(bulk.total)} {_PAST[bulk.action]}"
    return f"Bulk operation {bulk.id}, {bulk.phase}{by}: {done}{others}."


def runs_text(count: int) -> str:
    return f"{count:,} run{'s' * (count != 1)}"
