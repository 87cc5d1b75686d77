"""Builds the aiohttp application from the probes, the JSON API and the console."""

from collections.abc import Sequence

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from retoma._shared.errors import InvalidArgument, NotFound, RetomaError
from retoma_server.api.channels import as_refusal
from retoma_server.api.router import Api
from retoma_server.api.statuses import http_status
from retoma_server.web import guard, webhooks
from retoma_server.web.access import API
from retoma_server.web.console.site import add_pages, refusal_page
from retoma_server.web.console.visit import Visit
from retoma_server.web.rest.handlers import add_routes, refusal_response

# Probes and scrapers call by whatever name they have, and learn nothing of any run.
_UNGUARDED = ("/healthz", "/readyz", "/metrics")


def application(api: Api, allowed_hosts: Sequence[str] = ()) -> web.Application:
    check = guard.Guard(allowed_hosts).check

    async def healthz(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(_: web.Request) -> web.Response:
        if problem := api.problem:
            return web.Response(status=503, text=f"{problem}\n")
        return web.Response(text="ready\n")

    async def metrics(_: web.Request) -> web.Response:
        body = generate_latest(api.metrics)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    @web.middleware
    async def guarded(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if request.path not in _UNGUARDED and not webhooks.is_delivery(request):
                check(request)
            return await handler(request)
        except web.HTTPMethodNotAllowed as error:
            verbs = ", ".join(sorted(error.allowed_methods))
            wrong = InvalidArgument(f"this path takes {verbs}, not {error.method}")
            response = _refuse(request, wrong, 405)
            response.headers["Allow"] = verbs
            return response
        except web.HTTPNotFound:
            missing = "nothing is at this path"
            if request.path.startswith(("/api", "/runs/")):
                missing += ": /api/v1/openapi.json lists the API's routes, and a / in an id is %2F"
            return _refuse(request, NotFound(missing), 404)
        except Exception as error:
            refusal = as_refusal(error)
            return _refuse(request, refusal, http_status(refusal))

    app = web.Application(
        middlewares=[guarded], client_max_size=api.config.limits.payload_bytes + 2**20
    )
    app[API] = api
    app.on_response_prepare.append(guard.add_headers)
    app.router.add_get("/healthz", healthz)
    app.router.add_get("/readyz", readyz)
    app.router.add_get("/metrics", metrics)
    add_routes(app.router)
    webhooks.add_routes(app.router)
    add_pages(app)
    return app


def _refuse(request: web.Request, error: RetomaError, status: int) -> web.Response:
    if request.path.startswith((guard.API_PREFIX, webhooks.PREFIX)):
        return refusal_response(error, status)
    return refusal_page(Visit(request), error, status)
