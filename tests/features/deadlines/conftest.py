import sys

import pytest

from tests.features.deadlines import stage


@pytest.fixture(autouse=True)
def fresh_stage():
    stage.reset()


@pytest.fixture
def sources(request):
    return stage, sys.modules[request.module.__name__]


@pytest.fixture
async def staffed(app, sources):
    """`app`, with a worker for the stage and for the test's own module."""
    app.staff = await app.worker(*sources)
    return app


@pytest.fixture
async def once(served, sources):
    """Like `staffed`, for tests in which replay plays no part."""
    served.staff = await served.worker(*sources)
    return served
