import pytest

from tests.features.updates import app as desk
from tests.surfaces.cli.conftest import retoma as retoma
from tests.surfaces.web.conftest import http as http


@pytest.fixture(autouse=True)
def fresh_desk():
    desk.log.clear()
    desk.opened.clear()
