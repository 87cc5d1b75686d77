"""Schedules."""

from functools import partial

from aiohttp import web

from retoma._client.schedules import overlap_of
from retoma._errors import RunExists
from retoma.v1.run_service_pb2 import ListSchedulesRequest, ScheduleId, TriggerScheduleRequest
from retoma_server.web.console.visit import Notice, Page, Tab, Visit


async def show(visit: Visit) -> web.Response:
    request = ListSchedulesRequest(page_token=visit.query.get("page", ""))
    page = await visit.call("ListSchedules", request)
    return visit.render("schedules.html", page=page, overlap_of=overlap_of)


async def switch(method: str, done: str, visit: Visit) -> web.Response:
    name = (await visit.form()).get("schedule", "")
    await visit.call(method, ScheduleId(id=name))
    return visit.redirect(_back(visit), Notice(f"Schedule {name} was {done}"))


async def trigger(visit: Visit) -> web.Response:
    given = await visit.form()
    request = TriggerScheduleRequest(
        id=given.get("schedule", ""), request_id=given.get("request", "")
    )
    try:
        started = await visit.call("TriggerSchedule", request)
    except RunExists as error:
        return visit.redirect(_back(visit), Notice(str(error), "bad"))
    return visit.redirect(visit.run_url(started.id), Notice(f"This is the new run of {request.id}"))


def _back(visit: Visit) -> str:
    return visit.url("/schedules", page=visit.query.get("page"))


PAGES = (
    Page("GET", "/schedules", show, Tab("Schedules", "ListSchedules")),
    Page("POST", "/schedules/pause", partial(switch, "PauseSchedule", "paused")),
    Page("POST", "/schedules/resume", partial(switch, "ResumeSchedule", "resumed")),
    Page("POST", "/schedules/trigger", trigger),
)
