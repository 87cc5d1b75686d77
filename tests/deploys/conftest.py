import pytest

from tests.deploys.deploying import Fleet


@pytest.fixture
def fleet(app):
    return Fleet(app)
