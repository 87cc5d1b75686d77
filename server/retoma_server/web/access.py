"""Who sends a request."""

from aiohttp import web

from retoma._shared.methods import NAMESPACE_HEADER
from retoma_server.api.caller import Caller
from retoma_server.api.router import Api

API = web.AppKey("api", Api)
TOKEN_COOKIE = "retoma_token"


async def identify(request: web.Request) -> Caller:
    """By the bearer token, else by the cookie that signing in to the console leaves."""
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        token = request.cookies.get(TOKEN_COOKIE, "")
    namespace = request.headers.get(NAMESPACE_HEADER) or request.query.get("namespace", "")
    return await request.app[API].identify(printable(token.strip()), namespace)


def printable(text: str) -> str:
    """Bytes that are not UTF-8 reach us as lone surrogates, which nothing else can encode."""
    return text.encode(errors="replace").decode()


def path_values(request: web.Request) -> dict[str, str]:
    """Clients and proxies rewrite some paths, such as `..`, so `-` defers to the query."""
    return {
        name: request.query.get(name, value) if value == "-" else value
        for name, value in request.match_info.items()
    }
