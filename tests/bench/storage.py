"""The disk space that a system's tables take in Postgres."""

from contextlib import asynccontextmanager

import asyncpg

TABLES = "SELECT format('%I.%I', schemaname, tablename) FROM pg_tables WHERE schemaname = $1"
SCHEMA_BYTES = """
    SELECT sum(pg_total_relation_size(c.oid))::bigint
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE n.nspname = $1 AND c.relkind IN ('r', 'm')
"""


@asynccontextmanager
async def connect(target):
    connection = await asyncpg.connect(target.database_url)
    try:
        yield connection
    finally:
        await connection.close()


async def schema_bytes(target, *, compacted=False):
    """Tables, indexes and TOAST of the engine's schema, with dead rows unless `compacted`."""
    async with connect(target) as connection:
        if compacted:
            for (table,) in await connection.fetch(TABLES, target.engine):
                await connection.execute(f"VACUUM FULL {table}")
        size = await connection.fetchval(SCHEMA_BYTES, target.engine)
    if size is None:
        raise LookupError(f"the database has no tables in schema {target.engine!r}")
    return size
