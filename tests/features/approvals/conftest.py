import pytest

from retoma.testing import Environment
from tests.features.approvals import app


@pytest.fixture(autouse=True)
def nobody_told():
    app.told.clear()


@pytest.fixture
async def env(request):
    async with Environment(app, request.module) as env:
        yield env
