"""The disk space that a system's tables take in Postgres."""

import asyncpg

SCHEMA_BYTES = """
    SELECT sum(pg_total_relation_size(c.oid))::bigint
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE n.nspname = $1 AND c.relkind IN ('r', 'm')
"""


async def schema_bytes(target):
    """Tables, indexes and TOAST of the schema named after the engine, dead rows included."""
    connection = await asyncpg.connect(target.database_url)
    try:
        size = await connection.fetchval(SCHEMA_BYTES, target.engine)
    finally:
        await connection.close()
    if size is None:
        raise LookupError(f"the database has no tables in schema {target.engine!r}")
    return size
