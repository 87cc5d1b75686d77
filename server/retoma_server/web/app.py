"""The aiohttp application."""

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from retoma_server.api.surface import Api


def application(api: Api) -> web.Application:
    engine = api.engine

    async def healthz(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(_: web.Request) -> web.Response:
        if engine.stopping:
            return web.Response(status=503, text="shutting down\n")
        if not engine.directory.healthy:
            return web.Response(status=503, text="no contact with the database\n")
        return web.Response(text="ready\n")

    async def metrics(_: web.Request) -> web.Response:
        body = generate_latest(engine.metrics.registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    app = web.Application()
    app.router.add_get("/healthz", healthz)
    app.router.add_get("/readyz", readyz)
    app.router.add_get("/metrics", metrics)
    return app
