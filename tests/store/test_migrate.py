import asyncio
import subprocess
import sys
from contextlib import asynccontextmanager
from types import SimpleNamespace

import asyncpg
import pytest

from retoma_server.store.migrate import MigrationError, load_migrations, migrate
from tests.support.paths import ROOT
from tests.support.pgbouncer import pgbouncer
from tests.support.postgres import new_database, temporary_postgres

FIRST = "CREATE TABLE retoma.marks (mark text); INSERT INTO retoma.marks VALUES ('first');"
SECOND = "INSERT INTO retoma.marks VALUES ('segunda ñ');"
MIGRATOR = """
import asyncio, pathlib, sys
import asyncpg
from retoma_server.store.migrate import migrate

async def main(url, directory, name):
    connection = await asyncpg.connect(url, server_settings={"application_name": name})
    print(await migrate(connection, directory=pathlib.Path(directory)))
    await connection.close()

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.fixture(scope="module")
def cluster():
    with temporary_postgres(default_transaction_isolation="serializable") as postgres:
        yield postgres


@pytest.fixture
async def url(cluster):
    return await new_database(cluster)


@asynccontextmanager
async def connected(url, **options):
    connection = await asyncpg.connect(url, **options)
    try:
        yield connection
    finally:
        await connection.close()


@pytest.fixture
async def connection(url):
    async with connected(url) as connection:
        yield connection


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "0001_first.sql").write_text(FIRST)
    (tmp_path / "0002_second.sql").write_text(SECOND, encoding="utf-8-sig")
    return tmp_path


async def assert_applied_once(connection):
    marks = await connection.fetchval("SELECT array_agg(mark ORDER BY mark) FROM retoma.marks")
    names = await connection.fetchval("SELECT array_agg(name ORDER BY name) FROM retoma.migrations")
    assert (marks, names) == (["first", "segunda ñ"], ["0001_first", "0002_second"])


async def test_applies_only_what_is_missing(connection, directory):
    (directory / "0002_second.sql").rename(directory / "later")
    assert await migrate(connection, directory=directory) == 1
    (directory / "later").rename(directory / "0002_second.sql")
    assert await migrate(connection, directory=directory) == 2
    assert await migrate(connection, directory=directory) == 2
    await assert_applied_once(connection)


async def test_applies_the_shipped_migrations(connection):
    files = list((ROOT / "migrations").glob("*.sql"))
    assert await migrate(connection) == len(files) > 0


async def test_a_failed_migration_changes_nothing(connection, directory):
    (directory / "0003_broken.sql").write_text("SELECT 1 / 0")
    with pytest.raises(MigrationError, match=r"0003_broken failed.*division by zero"):
        await migrate(connection, directory=directory)
    assert await connection.fetchval("SELECT to_regnamespace('retoma')") is None


async def test_refuses_a_schema_from_other_code_by_name(connection, directory):
    await migrate(connection, directory=directory)
    (directory / "0002_second.sql").unlink()
    with pytest.raises(MigrationError, match=r"0002_second, which is newer .* 0001_first"):
        await migrate(connection, directory=directory)
    (directory / "0002_other.sql").write_text(SECOND)
    with pytest.raises(MigrationError, match=r"0002_second where .* 0002_other"):
        await migrate(connection, directory=directory)
    await assert_applied_once(connection)


async def test_refuses_an_old_postgres(directory):
    old = SimpleNamespace(get_server_version=lambda: SimpleNamespace(major=14))
    with pytest.raises(MigrationError, match="15 or newer, and this is Postgres 14"):
        await migrate(old, directory=directory)


@pytest.mark.parametrize("name", ["0004_gap.sql", "0002_twin.sql", "3_short.sql"])
def test_refuses_misnumbered_files(directory, name):
    (directory / name).touch()
    with pytest.raises(MigrationError, match=name):
        load_migrations(directory)


async def test_needs_no_right_to_create_once_current(url, connection, directory):
    await connection.execute("CREATE ROLE reader")
    async with connected(url, server_settings={"role": "reader"}) as reader:
        with pytest.raises(MigrationError, match="Grant this role CREATE"):
            await migrate(reader, directory=directory)
        await migrate(connection, directory=directory)
        await connection.execute("GRANT pg_read_all_data TO reader")
        assert await migrate(reader, directory=directory) == 2


@pytest.mark.slow
async def test_ten_processes_migrate_and_one_is_killed_midway(url, connection, directory):
    # The second file stops at a gate that this test holds, with the first already applied.
    gated = f"SELECT pg_advisory_xact_lock(1); {SECOND}"
    (directory / "0002_second.sql").write_text(gated, encoding="utf-8")
    await connection.execute("SELECT pg_advisory_lock(1)")
    command = [sys.executable, "-c", MIGRATOR, url, directory]
    processes = [
        await asyncio.create_subprocess_exec(*command, str(index), stdout=subprocess.PIPE)
        for index in range(10)
    ]
    waiting = """
        SELECT application_name FROM pg_locks JOIN pg_stat_activity USING (pid)
        WHERE locktype = 'advisory' AND NOT granted ORDER BY objid
    """
    while len(waiters := await connection.fetch(waiting)) < 10:
        assert all(process.returncode is None for process in processes)
        await asyncio.sleep(0.05)
    at_the_gate = processes.pop(int(waiters[0]["application_name"]))
    at_the_gate.kill()
    await at_the_gate.wait()
    await connection.execute("SELECT pg_advisory_unlock(1)")
    for process in processes:
        output, _ = await process.communicate()
        assert (output, process.returncode) == (b"2\n", 0)
    await assert_applied_once(connection)


@pytest.fixture
def pooled_url(url, tmp_path):
    """The database through PgBouncer in transaction mode, on two shared sessions."""
    with pgbouncer(url, tmp_path) as pooled:
        yield pooled


async def test_leaves_nothing_on_a_poolers_sessions(pooled_url, connection, directory):
    async def migrate_through_pooler():
        async with connected(pooled_url) as pooled:
            version = await migrate(pooled, directory=directory)
            assert await pooled.execute("SELECT FROM pg_prepared_statements") == "SELECT 0"
            return version

    assert await asyncio.gather(*(migrate_through_pooler() for _ in range(6))) == [2] * 6
    await assert_applied_once(connection)
    assert not await connection.fetch("SELECT FROM pg_locks WHERE locktype = 'advisory'")


async def test_serves_a_newer_schema_that_says_it_may(connection, directory):
    third = directory / "0003_third.sql"
    third.write_text("COMMENT ON TABLE retoma.migrations IS 'oldest schema: 2'")
    await migrate(connection, directory=directory)
    third.unlink()
    assert await migrate(connection, directory=directory) == 3
    (directory / "0002_second.sql").unlink()
    with pytest.raises(MigrationError, match="0003_third, which is newer"):
        await migrate(connection, directory=directory)


def test_each_new_migration_says_which_code_can_serve_it():
    said = "COMMENT ON TABLE retoma.migrations IS 'oldest schema: "
    assert [it.name for it in load_migrations()[7:] if said not in it.sql] == []
