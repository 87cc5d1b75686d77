"""Each case of the runbook, with the commands that docs/operations.md gives."""

import asyncio
import re
import shlex
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from tests.faults.chaos import ledger
from tests.support.dumps import sql, traces
from tests.support.paths import ROOT
from tests.support.postgres import new_database
from tests.support.processes import RETOMA
from tests.support.waiting import until, until_explained

TEXT = (ROOT / "docs/operations.md").read_text()
RUNS = 200
YES = "approve", {"approved": True}


def section(title):
    return TEXT.partition(f"### {title}\n")[2].partition("\n#")[0]


def commands(title):
    return [shlex.split(line) for line in re.findall(r"(?m)^retoma (.*)", section(title))]


class Shop:
    def __init__(self, processes):
        self.processes, self.ledger, self.worker = processes, processes.directory / "ledger", None

    async def open(self, *flags, **options):
        self.server = await self.processes.server("--lease", "3", *flags, **options)
        self.client = self.processes.client(self.server.address)
        return self

    async def deploy(self, *flags, **variables):
        if self.worker is not None:
            await self.worker.terminate()
        options = {
            "env": variables | {ledger.VARIABLE: self.ledger},
            "address": self.server.address,
        }
        self.worker = await self.processes.worker("tests.faults.runbook.shop", *flags, **options)

    def place(self, count, **options):
        starts = (
            self.client.start("order", n, id=f"A-{1042 + n}", **options) for n in range(count)
        )
        return asyncio.gather(*starts)

    async def until_all(self, status, count=RUNS):
        async def have_it():
            return len([run async for run in self.client.runs(status=status)]) == count

        await until(have_it, pause=0.1, timeout=60)

    async def type(self, words):
        done = await self.processes.cli(*words, stdin="y\n")
        assert done.status == 0, done.err
        return done.out + done.err

    async def check_all_are_paid_once(self, runs):
        assert {await run.result() for run in runs} == {"paid"}
        done = Counter((entry.order, entry.step) for entry in ledger.read(self.ledger))
        assert done == Counter((n, step) for n in range(len(runs)) for step in ("model", "pay"))


@pytest.fixture
def shop(processes):
    return Shop(processes)


@pytest.mark.parametrize("on_error", ["block", "fail"])
async def test_a_bad_deploy(shop, on_error):
    listing, show, retry = commands("A bad deploy")
    await (await shop.open()).deploy("--on-error", on_error, FIELD="aproved")
    runs = await shop.place(RUNS, signal=YES)
    await shop.until_all("blocked" if on_error == "block" else "failed")
    assert "order" in await shop.type(listing)
    assert re.search(r"(?s)aproved.*shop\.py", await shop.type(show))
    await shop.deploy("--on-error", on_error)
    if on_error == "fail":
        assert "200 of 200 runs retried" in await shop.type(retry)
    await shop.check_all_are_paid_once(runs)


@pytest.mark.parametrize("then", ["block", "fail"])
async def test_a_provider_s_outage(shop, then):
    [retry] = commands("A provider's outage")
    (down := shop.ledger.with_name("down")).touch()
    await (await shop.open()).deploy(THEN=then)
    runs = await shop.place(RUNS, signal=YES)
    await shop.until_all("blocked" if then == "block" else "failed")
    down.unlink()
    said = await shop.type(retry)
    assert re.search(r"(?s)finished: 200 of 200 runs retried.*200 runs match.*running: ", said)
    await shop.check_all_are_paid_once(runs)


async def test_a_stuck_run(shop):
    show, terminate, retry = commands("A stuck run")
    (hanging := shop.ledger.with_name("hanging")).touch()
    [run] = await (await shop.open()).place(1, signal=YES)
    assert (await shop.type(show)).splitlines()[1].startswith("Nobody is polling")
    await shop.deploy()
    await until_explained(run, "attempt 1 of pay to finish")
    assert "#2  activity pay" in await shop.type(show)
    hanging.unlink()
    await shop.type(terminate)
    await shop.type(retry)
    await shop.check_all_are_paid_once([run])


async def test_an_erasure_request_outlives_its_server(shop):
    listing, erase = commands("An erasure request")
    await (await shop.open()).deploy()
    await shop.place(1000, labels={"customer": "c-1042"})
    assert "c-1042" in await shop.type(listing)
    erasing = asyncio.create_task(shop.type(erase))
    url = shop.processes.database_url
    await until(lambda: sql(url, "SELECT FROM retoma.bulks WHERE done > 0"))
    shop.server.kill()
    assert await traces(url, "c-1042")
    await shop.server.start()
    assert "Erased 1,000 runs" in await erasing
    assert await traces(url, "c-1042") | await traces(url, "A-1") == set()


async def test_a_lost_key_and_a_rotation_that_is_killed(shop, tmp_path):
    processes, url = shop.processes, shop.processes.database_url
    old, new = [(await processes.cli("keys", "new")).out.strip() for _ in range(2)]
    (file := tmp_path / "keys").write_text(old)
    await (await shop.open("--encryption-keys-file", file)).deploy()
    runs = await shop.place(RUNS)
    await until(
        lambda: sql(url, f"SELECT FROM retoma.items WHERE lane LIKE '?%' OFFSET {RUNS - 1}")
    )
    await shop.server.terminate()

    file.write_text(new)
    assert await shop.server.spawn().wait() == 1
    assert old[:12] in shop.server.log
    [query] = re.findall(r"(?s)```sql\n(.*?)```", section("A lost key"))
    assert {row["id"] for row in await sql(url, query)} == {run.id for run in runs}

    file.write_text(f"{new}\n{old}\n")
    await shop.server.start()
    rotate = "keys", "rotate", "--database-url", url, "--encryption-keys-file", file
    killed = await processes.program(*RETOMA, *rotate, ready="rewritten")
    killed.kill()
    said = await shop.type(rotate)
    assert f"Servers no longer need {old[3:11]}" in said
    file.write_text(new)
    await shop.server.restart()
    await asyncio.gather(*(run.signal(*YES) for run in runs))
    await shop.check_all_are_paid_once(runs)
    assert not any(key[12:] in shop.server.log + killed.log + said for key in (old, new))


async def test_a_restore_from_backup(shop, shared_postgres):
    await (await shop.open()).deploy()
    runs = await shop.place(5)
    for run in runs:
        await until_explained(run, "signal")
    url = shop.processes.database_url
    programs = Path((await sql(url, "SELECT setting FROM pg_config WHERE name = 'BINDIR'"))[0][0])
    dump = [programs / "pg_dump", "--schema=retoma", "--format=custom", url]
    backup = await asyncio.to_thread(subprocess.check_output, dump)
    await asyncio.gather(*(run.signal(*YES) for run in runs))
    await shop.check_all_are_paid_once(runs)

    await shop.worker.terminate()
    await shop.server.terminate()
    restored = await new_database(shared_postgres[0])
    restore = [programs / "pg_restore", "--exit-on-error", "--dbname", restored]
    await asyncio.to_thread(subprocess.run, restore, input=backup, check=True)
    shop.worker = None
    await (await shop.open(database_url=restored)).deploy()
    for run in (shop.client.run(run.id) for run in runs):
        await until_explained(run, "signal")
        await run.signal(*YES)
        assert await run.result() == "paid"
    payments = [entry for entry in ledger.read(shop.ledger) if entry.step == "pay"]
    assert (len(payments), len({entry.key for entry in payments})) == (10, 5)
