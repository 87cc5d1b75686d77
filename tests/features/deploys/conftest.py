import pytest

from tests.features.deploys.deploying import Fleet


@pytest.fixture
def fleet(app):
    return Fleet(app)
