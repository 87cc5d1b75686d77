import pytest

from retoma.testing import Environment
from tests.features.recovery import app


@pytest.fixture(autouse=True)
def fresh_world():
    app.world.reset()


@pytest.fixture
async def env(request):
    async with Environment(app, request.module) as env:
        yield env


@pytest.fixture(params=["memory", "postgres"])
async def client(request, cluster):
    """A client of a server on each store, with a worker for the test's module."""
    if request.param == "memory":
        async with Environment(app, request.module) as env:
            yield env.client
    else:
        await (await cluster.start()).worker(app, request.module)
        yield cluster.client
