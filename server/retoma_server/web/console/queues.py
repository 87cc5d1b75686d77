"""Serves the page that shows workers and queues."""

from aiohttp import web

from retoma.v1.history_pb2 import Empty
from retoma_server.web.console.visit import Page, Tab, Visit


async def show(visit: Visit) -> web.Response:
    return visit.render("queues.html", report=await visit.call("Queues", Empty()))


PAGES = (Page("GET", "/workers", show, Tab("Workers", "Queues")),)
