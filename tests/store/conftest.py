import pytest

from retoma_server.store.memory import MemoryStore
from retoma_server.store.postgres import PostgresStore
from retoma_server.store.postgres.database import Database


@pytest.fixture
async def postgres_store(database_url):
    database = Database(database_url)
    await database.open()
    yield PostgresStore(database)
    await database.close()


@pytest.fixture(params=["memory", "postgres"])
def store(request):
    """An empty store of each kind. A test that takes it is part of their one contract."""
    return MemoryStore() if request.param == "memory" else request.getfixturevalue("postgres_store")
