"""Tokens, database passwords and payloads stay out of logs, at the most talkative level."""

import asyncio
from urllib.parse import urlsplit

import asyncpg
import pytest
from structlog.testing import capture_logs

from retoma import InvalidPayload, RunFailed, Unauthenticated, activity, workflow
from tests.features.security import app
from tests.support.processes import free_port, run_cli
from tests.support.proxy import Proxy
from tests.support.waiting import until_described, until_status

TOKEN, WRONG_TOKEN = "token-SECRET-" + "t" * 20, "wrong-SECRET"
PASSWORD, PAYLOAD = "password-SECRET", "payload-SECRET"


@pytest.mark.slow
async def test_a_server_and_a_worker_log_no_secret(processes, database_url):
    connection = await asyncpg.connect(database_url)
    name = urlsplit(database_url).path[1:]
    await connection.execute(f"CREATE ROLE {name} SUPERUSER LOGIN PASSWORD '{PASSWORD}'")
    await connection.close()
    with Proxy.for_database(database_url) as proxy:
        env = {"RETOMA_LOG_LEVEL": "debug", "RETOMA_TOKEN": TOKEN}
        server = await processes.server(
            "--auth",
            database_url=f"postgresql://{name}:{PASSWORD}@{proxy.address}/{name}",
            env=env | {"RETOMA_BOOTSTRAP_TOKENS": f"ops:admin:{TOKEN}"},
        )
        worker = await processes.worker(app.__name__, env=env)
        client = processes.client(token=TOKEN)
        assert await client.execute(app.plain, PAYLOAD) == PAYLOAD
        with pytest.raises(RunFailed, match=PAYLOAD):
            await client.execute(app.failing, PAYLOAD)
        with pytest.raises(InvalidPayload):
            await client.start("plain", {PAYLOAD: PAYLOAD})
        with pytest.raises(Unauthenticated):
            await processes.client(token=WRONG_TOKEN).start(app.plain, PAYLOAD)
        run = await client.start(app.asking)
        await run.signal(app.approve, PAYLOAD)
        await run.result()
        await run.delete()
        proxy.cut(refuse=True)
        await server.until_logged("lost the database")
        proxy.heal()
        await server.until_logged("the database is back")
        assert await worker.terminate() == await server.terminate() == 0
    assert "an attempt failed" in worker.log
    assert "SECRET" not in server.log + worker.log


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://app:{password}@127.0.0.1:{port}/db",
        "postgresql://127.0.0.1:{port}/db?password={password}",
        "postgresql://app:{password}@127.0.0.1:{port}x/db",
    ],
)
@pytest.mark.slow
async def test_a_database_that_cannot_be_used_is_named_without_its_password(url):
    done = await run_cli(
        "migrate", "--database-url", url.format(password=PASSWORD, port=free_port())
    )
    assert done.status == 1 and "database" in done.err
    assert "SECRET" not in done.out + done.err


async def test_a_blocked_run_is_logged_without_its_inputs(served):
    order = [PAYLOAD + "1", PAYLOAD + "2"]

    @activity(queue="nobody")
    async def pay(text: str) -> None: ...

    @workflow
    async def paying() -> None:
        await asyncio.gather(*map(pay, order))

    worker = await served.worker(paying)
    run = await served.client.start(paying)
    await until_described(run, lambda it: it.pending)
    await served.stop(worker)
    order.reverse()
    with capture_logs() as logs:
        await served.worker(paying)
        await run.signal("wake")
        await until_status(run, "blocked")
    assert "swapped" in str(logs)
    assert "SECRET" not in str(logs)
