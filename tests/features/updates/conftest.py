import pytest

from tests.features.updates import app as desk


@pytest.fixture(autouse=True)
def fresh_desk():
    desk.log.clear()
    desk.opened.clear()
