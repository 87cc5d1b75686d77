import pytest

from retoma_server.store.encryption.keys import Key
from retoma_server.store.memory import MemoryStore
from retoma_server.store.postgres import PostgresStore, key_registry
from retoma_server.store.postgres.database import Database


@pytest.fixture
async def postgres_store(database_url):
    database = Database(database_url)
    await database.open()
    yield PostgresStore(database)
    await database.close()


@pytest.fixture
async def encrypted_store(database_url):
    database = Database(database_url, cipher=key_registry.cipher_for([Key()]))
    await database.open()
    await key_registry.register(database)
    yield PostgresStore(database)
    await database.close()


@pytest.fixture(params=["memory", "postgres", pytest.param("encrypted", marks=pytest.mark.slow)])
def store(request):
    """An empty store of each kind. A test that takes it is part of their one contract."""
    return (
        MemoryStore()
        if request.param == "memory"
        else request.getfixturevalue(f"{request.param}_store")
    )
