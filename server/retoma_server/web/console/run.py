"""A run's page, and what can be done from it."""

import re
from functools import partial

from aiohttp import web

from retoma._errors import InvalidArgument, RunClosed
from retoma.v1.history_pb2 import Payload
from retoma.v1.run_service_pb2 import (
    ApprovalsRequest,
    CancelRequest,
    ForkRequest,
    RunDescription,
    RunRequest,
    SignalRequest,
)
from retoma_server.api.statuses import http_status
from retoma_server.engine.catalog import WORKFLOW
from retoma_server.timeline import OPEN, Row
from retoma_server.web.access import path_values
from retoma_server.web.console import folding
from retoma_server.web.console.chart import Chart
from retoma_server.web.console.forms import Form
from retoma_server.web.console.inbox import cards_of
from retoma_server.web.console.visit import Notice, Page, Visit

FOLDINGS = web.AppKey("foldings", folding.Foldings)

_ROWS = 100
_CARDS = 5


async def show(visit: Visit) -> web.Response:
    described = await _describe(visit)
    parts = (described.records - described.first_record - 1) // folding.PART_RECORDS + 1
    part = min(max(_number(visit.query.get("part"), parts), 1), parts)
    folded = await visit.request.app[FOLDINGS].of(visit, described, part - 1)
    request = ApprovalsRequest(run_id=described.run.id, page_size=_CARDS)
    asked = await visit.call("Approvals", request)

    rows = folded.timeline.rows
    if part == parts:
        waits = (it for it in asked.approvals if not it.token)
        rows = rows + [Row("signal", it.signal, it.since, state=OPEN) for it in waits]
    if visit.query.get("only"):
        rows = [row for row in rows if row.state == OPEN or row.failure or row.failed_attempts]
    # The latest rows, unless others are asked for.
    last = max(0, len(rows) - _ROWS)
    first = min(_number(visit.query.get("from"), last), last)
    if step := _number(visit.query.get("step"), 0):
        first = min(next((at for at, row in enumerate(rows) if row.step >= step), last), last)
    return visit.render(
        "run.html",
        described=described,
        run=described.run,
        cards=cards_of(asked.approvals),
        more_cards=bool(asked.next_page_token),
        chart=Chart(rows[first : first + _ROWS], described),
        records=folded.records,
        longest=folding.LONGEST_KEPT,
        step=step,
        first=first,
        size=_ROWS,
        count=len(rows),
        part=part,
        parts_count=parts,
    )


async def signal(visit: Visit) -> web.Response:
    described = await _describe(visit)
    run = described.run
    known = visit.api.engine.catalog.get(visit.caller.namespace, WORKFLOW, run.workflow)
    schemas = dict(known.signals) if known else {}
    schemas |= {it.signal: it.schema for it in described.waits if it.signal not in schemas}
    forms = {name: Form(schema, name) for name, schema in sorted(schemas.items())}
    given, problem, status = {}, "", 200
    if visit.request.method == "POST":
        given = await visit.form()
        name = given.get("signal", "")
        try:
            typed = "json" in given or name not in forms
            text = given.get("json", "").strip() or "true" if typed else forms[name].read(given)
            request = SignalRequest(
                id=run.id,
                name=name,
                payload=Payload(json=text),
                request_id=given.get("request", ""),
            )
            await visit.call("Signal", request)
            return visit.redirect(visit.run_url(run.id), Notice(f"Signal {name} was sent"))
        except (InvalidArgument, RunClosed) as error:
            problem, status = str(error), http_status(error)
    return visit.render(
        "signal.html",
        http_status=status,
        run=run,
        forms=forms,
        takes_any=not (known and known.signals),
        given=given,
        problem=problem,
    )


async def stop(method: str, notice: str, visit: Visit) -> web.Response:
    run = (await _describe(visit)).run
    await visit.call(
        method, CancelRequest(id=run.id, reason=(await visit.form()).get("reason", ""))
    )
    if run.closed_at:
        return visit.redirect(visit.run_url(run.id), Notice("The run had ended already", "bad"))
    return visit.redirect(visit.run_url(run.id), Notice(notice))


async def fork(visit: Visit) -> web.Response:
    given, run_id = await visit.form(), path_values(visit.request)["id"]
    request = ForkRequest(
        id=run_id,
        step=_number(given.get("step"), 0),
        new_keys="new_keys" in given,
        request_id=given.get("request", ""),
    )
    forked = await visit.call("Fork", request)
    return visit.redirect(
        visit.run_url(forked.id), Notice(f"This is the new run, forked from {run_id}")
    )


async def _describe(visit: Visit) -> RunDescription:
    request = RunRequest(id=path_values(visit.request)["id"])
    described: RunDescription = await visit.call("Describe", request)
    return described


def _number(text: str | None, default: int) -> int:
    if not text:
        return default
    if not re.fullmatch(r"[0-9]{1,12}", text):
        raise InvalidArgument(f"{text!r:.40} is not a whole number")
    return int(text)


_RUN = "/runs/{id:[^/]+}"

PAGES = (
    Page("GET", _RUN, show),
    Page("GET", f"{_RUN}/signal", signal),
    Page("POST", f"{_RUN}/signal", signal),
    Page("POST", f"{_RUN}/cancel", partial(stop, "Cancel", "The run was told to stop")),
    Page("POST", f"{_RUN}/terminate", partial(stop, "Terminate", "The run was terminated")),
    Page("POST", f"{_RUN}/fork", fork),
)
