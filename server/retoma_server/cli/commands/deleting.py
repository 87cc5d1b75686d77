"""Implements `retoma delete` and `retoma erase`, which remove what is stored."""

from typing import Annotated

from cyclopts import Parameter

from retoma_server.cli.connecting import LOCAL, Connect
from retoma_server.cli.filters import NO_FILTERS, Filters
from retoma_server.cli.in_bulk import (
    USUAL_PACE,
    Pace,
    RunOrFilters,
    Yes,
    in_bulk,
    is_one_run,
    runs_text,
)
from retoma_server.cli.options import Json, labels_of
from retoma_server.cli.output.json_lines import print_json
from retoma_server.cli.output.terminal import confirmed, note, say


async def delete(
    id: RunOrFilters = None,
    /,
    *,
    tree: Annotated[bool, Parameter(negative=(), show_default=False)] = False,
    filters: Filters = NO_FILTERS,
    pace: Pace = USUAL_PACE,
    connect: Connect = LOCAL,
) -> int:
    """Delete an ended run and its history for good. Its id can then be used again.

    Parameters
    ----------
    tree
        Delete its descendants too.
    """
    if not is_one_run(id, filters):
        return await in_bulk(connect, "delete", filters, pace, tree=tree)
    async with connect.client() as client:
        await client.run(id or "").delete(tree=tree)
    say(f"Deleted run {id!r}{' and its descendants' * tree}.")
    return 0


async def erase(
    *, label: list[str], yes: Yes = False, json: Json = False, connect: Connect = LOCAL
) -> int:
    """End and delete all that has some labels, with its descendants, forks and earlier executions.

    Parameters
    ----------
    label
        NAME=VALUE. If repeated, a run, event or schedule must have all.
    """
    labels = labels_of(label)
    async with connect.client() as client:
        if not yes:
            count = sum([1 async for _ in client.runs(labels=labels)])
            note(f"These labels are on {runs_text(count)}.")
            if not await confirmed(
                "Erase those, all that came from them, and labelled events and schedules?"
            ):
                say("Nothing was changed.")
                return 1
        erased = await client.erase(labels=labels)
    if json:
        print_json(erased._asdict())
    else:
        others = f"Events: {erased.events:,}. Schedules: {erased.schedules:,}."
        say(f"Erased {runs_text(erased.runs)}. {others}")
    return 0
