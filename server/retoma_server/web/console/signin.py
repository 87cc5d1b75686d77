"""Signs people in and out. The token is kept in a cookie that scripts cannot read."""

import re

from aiohttp import web

from retoma._shared.errors import Unauthenticated
from retoma_server.web.access import TOKEN_COOKIE
from retoma_server.web.console.visit import Page, Visit

_SIGNED_IN_FOR = 7 * 24 * 3600
# A path on this server. Browsers read `//host` and `/\host` as other sites.
_LOCAL = re.compile(r"/(?![/\\])[!-~]*")


def ask(visit: Visit, problem: str = "", then: str = "") -> web.Response:
    """Show the sign-in form in place of the requested page, to which it then leads."""
    visit.identity = None
    if visit.request.method == "GET" and not then:
        then = visit.request.raw_path
    response = visit.render("signin.html", http_status=401, problem=problem, then=then)
    response.headers["WWW-Authenticate"] = "Bearer"
    return response


async def home(visit: Visit) -> web.Response:
    return visit.redirect(visit.url(next(iter(visit.tabs()))))


async def sign_in(visit: Visit) -> web.Response:
    form = await visit.form()
    token, then = form.get("token", "").strip(), form.get("then", "")
    if not visit.api.authenticates:
        return visit.redirect("/")
    try:
        visit.identity = await visit.api.identify(token, "")
    except Unauthenticated:
        return ask(visit, "That token is unknown, or has been revoked.", then)
    may_see = any(then.startswith(path) for path in visit.tabs())
    response = visit.redirect(then if may_see and _LOCAL.fullmatch(then) else "/")
    # Behind a proxy that ends TLS, only the browser's own origin says that there is any.
    secure = visit.request.secure or visit.request.headers.get("Origin", "").startswith("https:")
    response.set_cookie(
        TOKEN_COOKIE, token, max_age=_SIGNED_IN_FOR, httponly=True, samesite="Lax", secure=secure
    )
    return response


async def sign_out(visit: Visit) -> web.Response:
    response = visit.redirect("/")
    response.del_cookie(TOKEN_COOKIE)
    return response


PAGES = (
    Page("GET", "/", home),
    Page("GET", "/sign-in", home),
    Page("POST", "/sign-in", sign_in, public=True),
    Page("POST", "/sign-out", sign_out, public=True),
)
