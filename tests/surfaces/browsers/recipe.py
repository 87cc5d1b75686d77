"""Takes the code of docs/browsers.md, so that tests run what readers copy."""

from types import ModuleType

from tests.support.paths import ROOT
from tests.surfaces.docs.test_pages import FENCE


def block_in(language):
    fences = FENCE.finditer((ROOT / "docs/browsers.md").read_text())
    (code,) = [it["code"] for it in fences if it["language"] == language and not it["marker"]]
    return code


def backend():
    """Return the recipe's app, with a sign-in that believes the header `User`."""
    module = ModuleType("recipe")
    exec(block_in("python"), vars(module))

    async def with_session(scope, receive, send):
        user = dict(scope.get("headers", ())).get(b"user", b"").decode()
        await module.app(scope | {"session": {"user": user}}, receive, send)

    return with_session
