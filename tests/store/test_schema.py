"""schema.sql, which is for reading, builds the same schema as the migrations do."""

import asyncpg

from tests.support.paths import ROOT
from tests.support.postgres import new_database

DEFINITIONS = """
    WITH relations AS (SELECT * FROM pg_class WHERE relnamespace = 'retoma'::regnamespace)
    SELECT format('%s: %s, %s, %s', relname, relkind, relpersistence, reloptions) FROM relations
    UNION ALL
    SELECT format(
        '%s column %s: %s %s, collation %s, not null %s, storage %s %s, default %s',
        r.relname, rank() OVER (PARTITION BY r.oid ORDER BY attnum), attname,
        format_type(atttypid, atttypmod), attcollation::regcollation, attnotnull,
        attstorage, attcompression, pg_get_expr(adbin, adrelid)
    )
    FROM relations r
    JOIN pg_attribute ON attrelid = r.oid AND attnum > 0 AND NOT attisdropped
    LEFT JOIN pg_attrdef ON adrelid = r.oid AND adnum = attnum
    UNION ALL
    SELECT pg_get_indexdef(oid) FROM relations WHERE relkind = 'i'
    UNION ALL
    SELECT conname || ' ' || pg_get_constraintdef(oid) FROM pg_constraint
    WHERE connamespace = 'retoma'::regnamespace
    UNION ALL
    SELECT pg_get_triggerdef(t.oid) FROM pg_trigger t JOIN relations r ON tgrelid = r.oid
    UNION ALL
    SELECT pg_get_functiondef(oid) FROM pg_proc WHERE pronamespace = 'retoma'::regnamespace
"""


async def definitions(url, script="SELECT"):
    connection = await asyncpg.connect(url)
    try:
        await connection.execute(script)
        return {row[0] for row in await connection.fetch(DEFINITIONS)}
    finally:
        await connection.close()


async def test_the_readable_schema_is_what_the_migrations_build(shared_postgres, database_url):
    empty = await new_database(shared_postgres[0])
    readable = await definitions(empty, (ROOT / "schema.sql").read_text())
    assert any("FUNCTION retoma.commit" in definition for definition in readable)
    assert readable == await definitions(database_url)
