"""A small payments service, standing in for a real one such as Stripe.

    python examples/payments.py [PORT]

It honours idempotency keys. Its first call is the worst kind of failure: the money moves, and the
caller is told that it did not. A retry without a key would pay twice.
"""

import os
import sys

from aiohttp import web


def payments_app() -> web.Application:
    refunds: dict[str, dict] = {}
    calls: list[str] = []

    async def create_refund(request: web.Request) -> web.Response:
        if not (key := request.headers.get("Idempotency-Key")):
            raise web.HTTPBadRequest(text="the Idempotency-Key header is missing")
        asked = await request.json()
        if asked["cents"] <= 0:
            raise web.HTTPBadRequest(text="a refund must be of one cent or more")
        calls.append(key)
        refund = refunds.setdefault(key, {"id": f"re_{len(refunds) + 1}", **asked})
        if len(calls) == 1:
            raise web.HTTPServiceUnavailable(text="try again")
        return web.json_response(refund)

    async def list_refunds(_: web.Request) -> web.Response:
        return web.json_response({"refunds": list(refunds.values()), "calls": calls})

    app = web.Application()
    app.add_routes([web.post("/refunds", create_refund), web.get("/refunds", list_refunds)])
    return app


if __name__ == "__main__":
    host = os.environ.get("PAYMENTS_HOST", "127.0.0.1")
    web.run_app(payments_app(), host=host, port=int(sys.argv[1]) if sys.argv[1:] else 7480)
