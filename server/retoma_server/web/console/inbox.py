"""The approvals inbox."""

from hashlib import blake2b
from typing import NamedTuple

from aiohttp import web

from retoma._errors import HookClosed, InvalidArgument, RunClosed
from retoma.v1.history_pb2 import Payload
from retoma.v1.run_service_pb2 import Approval, ApprovalsRequest, ResumeRequest, SignalRequest
from retoma_server.api.statuses import http_status
from retoma_server.web.console.forms import Form
from retoma_server.web.console.visit import Notice, Page, Tab, Visit

_PAGE_SIZE = 25
# No hook was opened at this time.
_NEVER = -1.0


class Card(NamedTuple):
    asked: Approval
    form: Form
    # Tells this question from any later one of the same run, token or signal.
    mark: str


def cards_of(approvals: list[Approval]) -> list[Card]:
    """A run may wait twice for the very same thing. That is shown once, until both are answered."""
    marked = {_mark(asked): asked for asked in approvals}
    return [Card(it, Form(it.schema, it.signal), mark) for mark, it in marked.items()]


async def show(visit: Visit) -> web.Response:
    request = ApprovalsRequest(
        run_id=visit.query.get("run", ""),
        page_size=_PAGE_SIZE,
        page_token=visit.query.get("page", ""),
    )
    page = await visit.call("Approvals", request)
    return visit.render("inbox.html", cards=cards_of(page.approvals), older=page.next_page_token)


async def answer(visit: Visit) -> web.Response:
    given = await visit.form()
    run_id, token, request_id = (given.get(name, "") for name in ("run", "token", "request"))
    back = visit.run_url(run_id) if given.get("from") == "run" else visit.url("/approvals")
    asked = await _still_asked(visit, run_id, given.get("mark", ""))
    try:
        if asked is not None:
            (card,) = cards_of([asked])
            try:
                await _send(visit, asked, card.form.read(given), request_id)
            except InvalidArgument as error:
                return visit.render(
                    "answer.html",
                    http_status=http_status(error),
                    card=card,
                    given=given,
                    problem=str(error),
                    back=back,
                )
        elif token:
            # Answers nothing, and says what became of the hook; or that this very form won.
            late = ResumeRequest(token=token, since=_NEVER, request_id=request_id)
            await visit.call("Resume", late)
        else:
            raise RunClosed(f"run {run_id!r} no longer asks this: it was answered, or has changed")
    except (HookClosed, RunClosed) as error:
        return _conclude(visit, back, Notice(f"Your answer was not used: {error}", "bad"))
    return _conclude(visit, back, Notice(f"Your answer was sent to {run_id}"))


def _conclude(visit: Visit, back: str, outcome: Notice) -> web.Response:
    if visit.is_scripted:
        return visit.render("outcome.html", outcome=outcome)
    return visit.redirect(back, outcome)


async def _still_asked(visit: Visit, run_id: str, mark: str) -> Approval | None:
    request = ApprovalsRequest(run_id=visit.api.checks.name(run_id, "the run's id"), page_size=1000)
    while True:
        page = await visit.call("Approvals", request)
        found: Approval | None = next((it for it in page.approvals if _mark(it) == mark), None)
        if found is not None or not page.next_page_token:
            return found
        request.page_token = page.next_page_token


async def _send(visit: Visit, asked: Approval, text: str, request_id: str) -> None:
    payload = Payload(json=text)
    if asked.token:
        await visit.call(
            "Resume",
            ResumeRequest(
                token=asked.token, since=asked.since, payload=payload, request_id=request_id
            ),
        )
    else:
        await visit.call(
            "Signal",
            SignalRequest(
                id=asked.run_id, name=asked.signal, payload=payload, request_id=request_id
            ),
        )


def _mark(asked: Approval) -> str:
    facts = (asked.run_id, asked.token, asked.signal, asked.prompt, asked.since, asked.schema)
    return blake2b(repr(facts).encode(), digest_size=10).hexdigest()


PAGES = (
    Page("GET", "/approvals", show, Tab("Approvals", "Approvals")),
    Page("POST", "/approvals", answer),
)
