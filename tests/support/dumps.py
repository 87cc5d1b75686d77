"""What somebody would find in a dump of the database."""

import asyncpg

_COLUMNS = """
    SELECT table_name, column_name, data_type FROM information_schema.columns
    JOIN information_schema.tables USING (table_schema, table_name)
    WHERE table_schema = 'retoma' AND table_type = 'BASE TABLE'
"""


async def sql(url, statement, *args):
    connection = await asyncpg.connect(url)
    try:
        return await connection.fetch(statement, *args)
    finally:
        await connection.close()


async def traces(url, text):
    """The columns, as `table.column`, in which some row has `text`."""
    searches = []
    for table, column, kind in await sql(url, _COLUMNS):
        value = f"t.{column}" if kind == "bytea" else f"convert_to(t.{column}::text, 'UTF8')"
        has_it = f"position($1::bytea IN {value}) > 0"
        searches.append(f"SELECT '{table}.{column}' FROM retoma.{table} t WHERE {has_it}")
    return {column for (column,) in await sql(url, " UNION ".join(searches), text.encode())}
