"""The proxy does to connections what other tests rely on."""

import asyncio

import asyncpg
import pytest

from tests.support.proxy import Proxy


async def test_pause_holds_and_a_black_hole_loses_and_a_cut_resets(database_url):
    with Proxy.for_database(database_url) as proxy:
        connection = await asyncpg.connect(proxy.url)
        proxy.pause()
        query = asyncio.ensure_future(connection.fetchval("SELECT 1"))
        assert not (await asyncio.wait([query], timeout=0.05))[0]
        proxy.heal()
        assert await query == 1

        proxy.black_hole()
        query = asyncio.ensure_future(connection.fetchval("SELECT 2"))
        proxy.heal()
        fresh = await asyncpg.connect(proxy.url)
        assert await fresh.fetchval("SELECT 3") == 3
        assert not query.done()

        proxy.cut(refuse=True)
        with pytest.raises((asyncpg.PostgresConnectionError, OSError)):
            await query
        with pytest.raises((asyncpg.PostgresConnectionError, OSError)):
            await asyncpg.connect(proxy.url)
