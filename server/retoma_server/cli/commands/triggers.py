"""Implements `retoma trigger`, and `retoma events`, which shows what triggers have done."""

from collections.abc import Iterator, Sequence
from json import loads
from typing import Annotated

from cyclopts import App, Parameter

from retoma._shared.durations import describe
from retoma._shared.names import check_name
from retoma.v1 import triggers_pb2 as service
from retoma.v1.history_pb2 import Empty
from retoma_server.cli.commands.listing import Limit, _pages, _table
from retoma_server.cli.connecting import LOCAL, Connect
from retoma_server.cli.options import Json
from retoma_server.cli.output.json_lines import print_json
from retoma_server.cli.output.screen import Cell, clock
from retoma_server.cli.output.terminal import note
from retoma_server.views.json_output import to_json

_VERBS = {service.VERB_START: "start", service.VERB_CANCEL: "cancel"}
_STATES: dict[int, Cell] = {
    service.REACTION_STATE_PENDING: ("pending", "yellow"),
    service.REACTION_STATE_DONE: ("done", "green"),
    service.REACTION_STATE_SKIPPED: ("skipped", "dim"),
    service.REACTION_STATE_REFUSED: ("refused", "red"),
}

app = App(name="trigger", help="List the events that start and cancel runs.")


@app.command(name="list")
async def list_triggers(*, json: Json = False, connect: Connect = LOCAL) -> None:
    """List the triggers that are in force."""
    found = (await connect.call("ListTriggers", Empty())).triggers
    if json:
        print_json(loads(to_json(it)) for it in found)
    elif found:
        headings = ("EVENT", "DOES", "WORKFLOW", "ID", "DEBOUNCE", "MATCH")
        _table(headings, list(map(_trigger_row, found)))
    else:
        note("No triggers. A worker registers those of its workflows as it starts.")


@app.command
async def remove(
    workflow: Annotated[str, Parameter(help="The workflow's name.")], /, *, connect: Connect = LOCAL
) -> None:
    """Remove the triggers of a workflow that has been deleted or renamed."""
    request = service.RemoveTriggersRequest(workflow=check_name(workflow, "the workflow's name"))
    await connect.call("RemoveTriggers", request)
    note(f"No event starts or cancels {workflow} any more.")


async def events(
    name: Annotated[str, Parameter(help="The events' name.")],
    /,
    *,
    limit: Limit = 20,
    json: Json = False,
    connect: Connect = LOCAL,
) -> None:
    """List the newest events of one name, with what each has started or cancelled, or why not."""
    request = service.ListEventsRequest(name=check_name(name, "the event's name"))
    found, _ = await _pages(connect, "ListEvents", request, "events", limit)
    if json:
        print_json(loads(to_json(it)) for it in found)
    elif found:
        headings = ("AT", "ID", "WOKE", "TRIGGER", "RUN", "STATE", "REASON")
        _table(headings, [row for event in found for row in _event_rows(event)])
    else:
        note(f"No events {name!r}.")


def _trigger_row(it: service.Trigger) -> Sequence[Cell]:
    match = ", ".join(f"{path}={value}" for path, value in sorted(it.match.items()))
    verb = "restart" if it.restart else _VERBS[it.verb]
    debounce = describe(it.debounce) if it.debounce else "-"
    return it.event, verb, it.workflow, it.id or "-", debounce, match or "-"


def _event_rows(event: service.EventSummary) -> Iterator[Sequence[Cell]]:
    head = clock(event.at), event.id, str(event.woken)
    if not event.reactions:
        yield *head, "-", "-", "-", "it matched no trigger"
    for it in event.reactions:
        what = f"{_VERBS[it.verb]} {it.workflow}"
        yield *head, what, it.run_id or "-", _STATES[it.state], it.reason
        head = "", "", ""
