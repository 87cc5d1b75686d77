import asyncio
import gc
import signal
import warnings

import asyncpg
import pytest

from retoma_server.engine.config import Config
from retoma_server.store.migrate import migrate
from tests.support.cluster import Cluster
from tests.support.paths import ROOT
from tests.support.postgres import drop_database, new_database, temporary_postgres
from tests.support.processes import Processes


@pytest.fixture(scope="module")
def no_earlier_garbage():
    """For modules that watch warnings or logs, where the collector would report other tests'."""
    with warnings.catch_warnings(action="ignore"):
        gc.collect()


@pytest.fixture(scope="session")
def shared_postgres():
    """One cluster for all tests that do not crash it, and a migrated database to copy."""

    async def make_template():
        url = await new_database(postgres)
        connection = await asyncpg.connect(url)
        await migrate(connection)
        await connection.close()
        return url

    with (
        # Never crashed, so it need not sync. Tests of durability start their own.
        temporary_postgres(fsync="off", full_page_writes="off") as postgres,
        asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner,
    ):
        yield postgres, runner.run(make_template())


@pytest.fixture
async def database_url(shared_postgres):
    postgres, template = shared_postgres
    url = await new_database(postgres, template=template)
    yield url
    await drop_database(postgres, url)


@pytest.fixture
async def cluster(database_url):
    """Nothing is started yet."""
    async with Cluster(database_url) as cluster:
        yield cluster


@pytest.fixture
async def served(cluster):
    """A started server, and a client."""
    return await cluster.start()


@pytest.fixture(params=["warm", pytest.param("replayed", marks=pytest.mark.slow)])
async def app(request, database_url):
    """Like `served`, and run twice: with caches, and with none, so that each turn is a replay."""
    warm = request.param == "warm"
    async with Cluster(
        database_url, **({"verify": True} if warm else {"cache_size": 0})
    ) as cluster:
        yield await cluster.start(engine=None if warm else Config(cache_size=0))


@pytest.fixture
async def processes(database_url, tmp_path):
    """Starts real server and worker processes. Nothing is started yet."""
    async with Processes(database_url, tmp_path) as processes:
        yield processes


def pytest_configure():
    # A shell ignores SIGINT in background jobs, and the processes that tests interrupt would too.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        needs_program = {"new_page", "node", "pooled_url"} & set(item.fixturenames)
        if needs_program or item.path.is_relative_to(ROOT / "tests/packaging"):
            item.add_marker("programs")
        if item.path.is_relative_to(ROOT / "tests/faults"):
            item.add_marker("slow")
    # What collection has imported stays for good, so no test need pay for scanning it.
    gc.freeze()
