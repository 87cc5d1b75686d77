import json
import shutil
from pathlib import Path

import pytest

from tests.support.node import Node, installed_packages
from tests.surfaces.browsers import desk
from tests.surfaces.browsers.recipe import block_in
from tests.surfaces.web.conftest import http  # noqa: F401


@pytest.fixture(autouse=True)
def fresh_desk():
    desk.opened.clear()
    desk.paid.clear()


@pytest.fixture(scope="session")
def npm_packages():
    return installed_packages()


@pytest.fixture
def node(npm_packages, tmp_path):
    return Node(tmp_path, npm_packages)


@pytest.fixture
async def ai(node):
    """Calls a function of `tabs.js`, which holds chats of the real `ai` package."""
    shutil.copy(Path(__file__).with_name("tabs.js"), node.folder)
    (node.folder / "transport.js").write_text(block_in("js"))
    async with node.started("tabs.js") as process:

        async def call(name, *args):
            process.stdin.write(json.dumps([name, *args]).encode() + b"\n")
            return json.loads(await process.stdout.readline())

        yield call
