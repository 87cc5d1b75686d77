"""Serves `POST /webhooks/NAME`, at which other systems publish events."""

from functools import partial

from aiohttp import web

from retoma._shared.errors import PayloadTooLarge, Unauthenticated
from retoma_server.api.statuses import http_status
from retoma_server.web.access import API
from retoma_server.web.rest.handlers import refusal_response
from retoma_server.web.rest.reading import read_body

PREFIX = "/webhooks/"


def add_routes(router: web.UrlDispatcher) -> None:
    router.add_post(PREFIX + "{name}", _receive)
    router.add_post(PREFIX + "{name}/{secret}", _receive)


def is_delivery(request: web.Request) -> bool:
    """Return whether a request is for a webhook.

    Such a request needs no guard, and may come by any host name: it is trusted for its signature
    alone, which no page in a visitor's browser can make.
    """
    return request.match_info.handler is _receive


async def _receive(request: web.Request) -> web.Response:
    path = request.match_info
    try:
        text, headers = await request.app[API].deliveries.receive(
            request.query.get("namespace", ""),
            path["name"],
            path.get("secret", ""),
            {name.lower(): value for name, value in request.headers.items()},
            partial(_read, request),
        )
    except Unauthenticated as error:
        response = refusal_response(Unauthenticated(str(error)), http_status(error))
        del response.headers["WWW-Authenticate"]  # no token would help
        return response
    return web.Response(text=text, headers=headers)


async def _read(request: web.Request) -> bytes:
    limit = request.app[API].config.limits.webhook_bytes
    try:
        return await read_body(request.clone(client_max_size=limit))
    except PayloadTooLarge:
        raise PayloadTooLarge(
            f"the body is over the limit of {limit:,} bytes: raise --max-webhook-bytes"
        ) from None
