"""A real, throwaway Postgres for tests.

with temporary_postgres() as postgres:
    url = await new_database(postgres)
"""

import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

import asyncpg

from retoma_server.embedded import EmbeddedPostgres


@contextmanager
def temporary_postgres(**settings) -> Iterator[EmbeddedPostgres]:
    """A started cluster that is deleted afterwards. Keywords are Postgres parameters."""
    with tempfile.TemporaryDirectory(prefix="retoma-postgres-") as directory:
        postgres = EmbeddedPostgres(directory, settings={"max_connections": 300, **settings})
        try:
            yield postgres.start()
        finally:
            postgres.crash()  # a checkpoint would only write what is about to be deleted


@contextmanager
def standby_of(primary: EmbeddedPostgres) -> Iterator[EmbeddedPostgres]:
    """A streaming copy, which commits wait for if the primary has `synchronous_standby_names`."""
    primary.stop()
    copy = primary.data_dir.with_name(primary.data_dir.name + "-standby")
    shutil.copytree(primary.data_dir, copy)
    (copy / "cluster/standby.signal").touch()
    standby = EmbeddedPostgres(
        copy, settings={"primary_conninfo": primary.url, "max_connections": 300}
    )
    try:
        primary.start()
        yield standby.start()
    finally:
        standby.crash()
        shutil.rmtree(copy)


async def new_database(postgres: EmbeddedPostgres, *, template: str | None = None) -> str:
    """Return the URL of a new database: empty, or a copy of the idle one at URL `template`."""
    name = f"test_{uuid.uuid4().hex}"
    source = "template0" if template is None else _name(template)
    await _execute(postgres, f'CREATE DATABASE "{name}" TEMPLATE "{source}" STRATEGY FILE_COPY')
    return postgres.url_for(name)


async def drop_database(postgres: EmbeddedPostgres, url: str) -> None:
    """Drop a database and its connections. This forces a checkpoint, so is not free."""
    await _execute(postgres, f'DROP DATABASE "{_name(url)}" WITH (FORCE)')


def _name(url: str) -> str:
    return urlsplit(url).path.removeprefix("/")


async def _execute(postgres: EmbeddedPostgres, statement: str) -> None:
    connection = await asyncpg.connect(postgres.url)
    try:
        await connection.execute(statement)
    finally:
        await connection.close()
