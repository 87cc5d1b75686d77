"""Identifies the sender of an HTTP request, and reads the values in its path."""

from aiohttp import web

from retoma._shared.methods import NAMESPACE_HEADER
from retoma_server.api.caller import Caller
from retoma_server.api.router import Api

API = web.AppKey("api", Api)
TOKEN_COOKIE = "retoma_token"


async def identify(request: web.Request) -> Caller:
    """Identify the caller by the bearer token, or else by the console's sign-in cookie."""
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        token = request.cookies.get(TOKEN_COOKIE, "")
    namespace = request.headers.get(NAMESPACE_HEADER) or request.query.get("namespace", "")
    return await request.app[API].identify(printable(token.strip()), namespace)


def printable(text: str) -> str:
    """Replace the lone surrogates that stand for bytes which were not UTF-8."""
    return text.encode(errors="replace").decode()


def path_values(request: web.Request) -> dict[str, str]:
    """Return the values in a request's path, taking any that is `-` from the query instead.

    Clients and proxies rewrite some paths, such as `..`, so those values cannot go in the path.
    """
    return {
        name: request.query.get(name, value) if value == "-" else value
        for name, value in request.match_info.items()
    }
