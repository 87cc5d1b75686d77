"""Serves the page that sends a run any signal, whether or not the run is waiting for it."""

from collections.abc import Mapping
from typing import NamedTuple

from aiohttp import web

from retoma._payloads import wire
from retoma._shared.errors import InvalidArgument
from retoma.v1.run_service_pb2 import SignalRequest
from retoma_server.api.channels import as_refusal
from retoma_server.api.statuses import http_status
from retoma_server.web.console import feedback
from retoma_server.web.console.feedback import Feedback
from retoma_server.web.console.forms import Form, digest
from retoma_server.web.console.run import RUN_PATH, describe
from retoma_server.web.console.visit import Notice, Page, Visit


class Offer(NamedTuple):
    """Holds a signal that the run is known to take, with its form."""

    schema: str
    form: Form
    # Changes with the schema, and so with what the form's controls mean.
    mark: str


async def signal(visit: Visit) -> web.Response:
    described = await describe(visit)
    run = described.run
    known = visit.api.workflow(visit.caller, run.workflow)
    schemas = dict(known.signals) if known else {}
    schemas |= {it.signal: it.schema for it in described.waits if it.signal not in schemas}
    offers = {name: Offer(it, Form(it, name), digest(it)) for name, it in sorted(schemas.items())}
    free_form = Offer("", Form.for_json("json"), "")
    # The name of the form that was sent, which is None for the one that takes any signal.
    sent, said, status = None, Feedback(), 200
    if visit.request.method == "POST":
        given = await visit.form()
        name = given.get("signal", "")
        is_typed = "json" not in given and (name in offers or "mark" in given)
        sent, offer = (name, offers.get(name)) if is_typed else (None, free_form)
        try:
            outcome = await _send(visit, run.id, given, offer)
            return visit.redirect(visit.run_url(run.id), outcome)
        except Exception as error:
            refusal = as_refusal(error)
            if offer is None or given.get("mark", offer.mark) != offer.mark:
                raise refusal from None
            status = http_status(refusal)
            said = feedback.of_error(refusal, offer.form, given, visit.api.checks, offer.schema)
    return visit.render(
        "signal.html",
        http_status=status,
        run=run,
        execution=described.execution,
        offers=offers,
        free_form=free_form.form,
        takes_any=not (known and known.signals),
        sent=sent,
        said=said,
        blank=Feedback(),
    )


async def _send(visit: Visit, run_id: str, given: Mapping[str, str], offer: Offer | None) -> Notice:
    name, request_id = given.get("signal", ""), given.get("request", "")
    answering = visit.api.answering
    if (earlier := await answering.earlier(visit.caller, run_id, request_id)) is not None:
        return feedback.of_repeat(earlier, given, "sent this")
    if offer is None or given.get("mark", offer.mark) != offer.mark:
        raise InvalidArgument(
            f"signal {name!r:.100} has changed since this form was opened, so its fields may mean "
            "something else: go back, reload the page and fill it in again"
        )
    payload = wire.of_text(offer.form.read(given))
    request = SignalRequest(
        id=run_id, name=name, payload=payload, request_id=request_id, refuse_repeat=True
    )
    await visit.call("Signal", request)
    # Another press on this very form may have come first, and then this one was dropped.
    stored = await answering.earlier(visit.caller, run_id, request_id)
    if (
        stored
        and stored.name
        and (stored.name, wire.text_of(stored.payload)) != (name, wire.text_of(payload))
    ):
        return feedback.of_repeat(stored, given, "sent this")
    return Notice(f"Signal {name} was sent")


PAGES = (
    Page("GET", f"{RUN_PATH}/signal", signal),
    Page("POST", f"{RUN_PATH}/signal", signal),
)
