import pytest

from retoma.testing import Environment
from tests.features.forks import app


@pytest.fixture(autouse=True)
def fresh_world():
    app.world.reset()


@pytest.fixture
async def env(request):
    async with Environment(app, request.module) as env:
        yield env
