import asyncio

import asyncpg
import pytest

from retoma import InvalidArgument, Unauthenticated, Unavailable, Worker
from retoma_server.api import tokens
from retoma_server.engine.config import Config
from retoma_server.store.memory import MemoryStore
from tests.features.security import app
from tests.support.processes import run_cli
from tests.support.proxy import Proxy
from tests.support.waiting import until

FIRST, SECOND = "a" * 24, "b" * 24


async def is_refused(client):
    try:
        await anext(client.runs(), None)
    except Unauthenticated:
        return True
    return False


@pytest.mark.slow
async def test_the_command_creates_lists_and_revokes_and_only_a_hash_is_stored(cluster):
    env = {"RETOMA_DATABASE_URL": cluster.database_url}
    made = await run_cli("token", "create", "ci", "--role", "client", "--namespace", "red", env=env)
    secret = made.out.strip()
    client = await cluster.connect(await cluster.server(auth=True), token=secret)
    await client.start(app.sleeping)

    connection = await asyncpg.connect(cluster.database_url)
    row = await connection.fetchrow("SELECT t::text, digest FROM retoma.tokens t")
    await connection.close()
    assert secret not in row[0] and secret.encode() not in row[1]

    assert (await run_cli("token", "revoke", "ci", "--namespace", "red", env=env)).status == 0
    await until(lambda: is_refused(client))
    [listed] = (await run_cli("token", "list", "--json", env=env)).json
    assert (listed["namespace"], listed["name"], listed["role"]) == ("red", "ci", "client")
    assert listed["revoked_at"] and secret not in str(listed)


@pytest.mark.parametrize(
    ("name", "role", "namespace", "complaint"),
    [
        ("taken", "viewer", "default", "revoke that token first"),
        ("x", "root", "default", "choose from admin, worker"),
        ("", "viewer", "default", "name is empty"),
        ("x", "viewer", "two words", "cannot be a namespace"),
    ],
)
async def test_a_token_that_makes_no_sense_is_refused(name, role, namespace, complaint):
    store = MemoryStore().tokens
    await tokens.create(store, "taken", "admin")
    with pytest.raises(InvalidArgument, match=complaint):
        await tokens.create(store, name, role, namespace)


async def test_a_revocation_reaches_every_server_and_ends_a_worker(guarded):
    servers = guarded.server, await guarded.cluster.server(auth=True)
    secret = await tokens.create(guarded.tokens, "fleet", "worker")
    clients = [await guarded.cluster.connect(server, token=secret) for server in servers]
    working = asyncio.create_task(Worker(clients[0], app, grace=0).run())
    for client in clients:
        assert await client.execute(app.plain, "hi") == "hi"

    await guarded.tokens.revoke("default", "fleet")
    for client in clients:
        await until(lambda client=client: is_refused(client))
    await (await guarded.client("client")).start(app.plain, "never run")
    with pytest.raises(Unauthenticated, match="'fleet' is revoked"):
        await working


@pytest.mark.parametrize("fault", ["cut", "pause"])
async def test_an_outage_logs_nobody_out(cluster, fault):
    with Proxy.for_database(cluster.database_url) as proxy:
        server = await cluster.server(
            database_url=proxy.url,
            auth=True,
            bootstrap_tokens=f"known:worker:{FIRST},unseen:worker:{SECOND}",
            engine=Config(lease=0.6),
        )
        await server.api.identify(FIRST, "")
        proxy.cut(refuse=True) if fault == "cut" else proxy.pause()
        await until(lambda: not server.engine.membership.healthy)
        await asyncio.sleep(
            server.engine.config.heartbeat
        )  # at least as long as a token is trusted
        assert (await server.api.identify(FIRST, "")).name == "known"
        if fault == "cut":
            with pytest.raises(Unavailable):  # which callers try again, unlike Unauthenticated
                await server.api.identify(SECOND, "")
        proxy.heal()
        await cluster.stop(server)


async def test_bootstrapping_again_rotates_and_never_revives(cluster):
    async def served_with(secret):
        return await cluster.server(auth=True, bootstrap_tokens=f"\ufeffred/ops:admin:{secret}\r\n")

    await asyncio.gather(served_with(FIRST), served_with(FIRST))
    await served_with(SECOND)
    straggler = await served_with(FIRST)
    with pytest.raises(Unauthenticated, match="revoked"):
        await straggler.api.identify(FIRST, "")
    caller = await straggler.api.identify(SECOND, "")
    assert (caller.namespace, caller.name, caller.role) == ("red", "ops", "admin")
    with pytest.raises(InvalidArgument, match="belongs to the admin token red/ops"):
        await cluster.server(auth=True, bootstrap_tokens=f"red/ops:viewer:{SECOND}")
    with pytest.raises(InvalidArgument, match="add --auth"):
        await cluster.server(bootstrap_tokens=f"ops:admin:{SECOND}")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (FIRST, "cannot be read"),
        (f"ops:{FIRST}:admin", "cannot be read"),
        ("ops:admin:aaaa", "at least 24"),
        ("ops:admin:$(ADMIN_TOKEN)", "at least 24"),
        (f"ops:admin:{FIRST},ci:client:{FIRST}", "token 2 repeats"),
        (f"ops:admin:{FIRST} ops:client:{SECOND}", "token 2 repeats"),
    ],
)
def test_a_bad_bootstrap_entry_is_named_and_not_quoted(text, complaint):
    with pytest.raises(InvalidArgument, match=complaint) as refused:
        tokens.parse_bootstrap(text)
    assert "aaaa" not in str(refused.value)
