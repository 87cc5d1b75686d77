"""The token commands leave the schema alone, and say truly what they did."""

import shutil

import pytest

from retoma import Unavailable
from retoma_server.api import tokens
from retoma_server.store.migrate import migrate
from retoma_server.store.postgres.tokens import PostgresTokens
from tests.faults.production.common import connected
from tests.support.paths import ROOT
from tests.support.postgres import drop_database, new_database

MIGRATIONS = sorted((ROOT / "migrations").glob("*.sql"))
COMMANDS = ("create ci --role client", "list", "revoke ci")


@pytest.fixture
async def empty_database(shared_postgres, monkeypatch):
    url = await new_database(shared_postgres[0])
    monkeypatch.setenv("RETOMA_DATABASE_URL", url)
    yield url
    await drop_database(shared_postgres[0], url)


async def test_the_token_commands_do_not_migrate_an_older_schema(retoma, empty_database, tmp_path):
    for path in MIGRATIONS[:-1]:
        shutil.copy(path, tmp_path)
    async with connected(empty_database) as connection:
        older = await migrate(connection, directory=tmp_path)
        for words in COMMANDS:
            assert (await retoma("token", *words.split())).status == 0
            assert await connection.fetchval("SELECT count(*) FROM retoma.migrations") == older


async def test_the_token_commands_make_no_schema(retoma, empty_database):
    async with connected(empty_database) as connection:
        for words in COMMANDS:
            done = await retoma("token", *words.split())
            assert await connection.fetchval("SELECT to_regnamespace('retoma')") is None
            assert done.status == 1 and "run `retoma migrate`" in done.err


async def test_a_token_command_whose_commit_is_not_acknowledged(served, retoma, monkeypatch):
    def lose_first_acknowledgement(name):
        write = getattr(PostgresTokens, name)

        async def unacknowledged(*args):
            monkeypatch.setattr(PostgresTokens, name, write)
            await write(*args)
            raise Unavailable("the connection was cut")

        monkeypatch.setattr(PostgresTokens, name, unacknowledged)

    monkeypatch.setenv("RETOMA_DATABASE_URL", served.database_url)
    lose_first_acknowledgement("add")
    lose_first_acknowledgement("revoke")
    made = await retoma("token", "create", "ci", "--role", "client")
    assert made.status == 0
    store, digest = served.main.engine.store.tokens, tokens.digest_of(made.out.strip())
    assert (await store.find(digest)).name == "ci"

    assert (await retoma("token", "revoke", "ci")).out.startswith("Revoked")
    assert (await store.find(digest)).revoked_at
    again, unknown = await retoma("token", "revoke", "ci"), await retoma("token", "revoke", "cd")
    assert again.status == 0 and "revoked already" in again.out
    assert unknown.status == 1 and "no token of that name" in unknown.err
