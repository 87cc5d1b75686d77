import httpx
import pytest

from tests.surfaces.web import shop
from tests.surfaces.web.browsing import new_page  # noqa: F401

TOKENS = {
    name: f"{name}-0123456789abcdef0123456789abcdef" for name in ("root", "ana", "ben", "vera")
}
ROLES = {"root": "admin", "ana": "approver", "ben": "approver", "vera": "viewer"}


@pytest.fixture
async def open_shop(served):
    """A server without authentication, and a worker."""
    await served.worker(shop)
    return served


@pytest.fixture
async def guarded_shop(cluster):
    """A server that needs tokens, and a worker. `.client` is the admin's."""
    entries = ",".join(f"{name}:{ROLES[name]}:{token}" for name, token in TOKENS.items())
    cluster.tokens = TOKENS
    cluster.main = await cluster.server(auth=True, bootstrap_tokens=entries)
    cluster.client = await cluster.connect(cluster.main, token=TOKENS["root"])
    await cluster.worker(shop)
    return cluster


@pytest.fixture
async def http(cluster):
    """A client of `cluster.main`, which a fixture named before this one has started."""
    url = cluster.main.http_url
    async with httpx.AsyncClient(base_url=url, trust_env=False, verify=False, timeout=50) as client:
        yield client
