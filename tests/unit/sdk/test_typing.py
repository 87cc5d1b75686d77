"""What mypy makes of users' code."""

import re
import subprocess
import sys

import pytest

from tests.support.paths import ROOT

pytestmark = pytest.mark.slow

# A line that ends in `# wrong` must be an error, and no other may be.
PROGRAM = """
from typing import Any, assert_type

from retoma import Client, Run, Signal, SyncClient, activity, step, workflow

class Ticket: ...

approve = Signal("approve", Ticket)
stop = Signal("stop")

@activity
async def pay(order: str, cents: int) -> str: return order

@activity(timeout=30)
def count(order: str) -> int: return 0

class Bank:
    @activity
    async def pay(self, cents: int) -> str: return ""

    @activity(timeout=30)
    def balance(self) -> int: return 0

@workflow
async def banking(bank: Bank) -> None:
    assert_type(await Bank.pay(1), str)
    assert_type(await bank.pay.options(timeout=5)(cents=1), str)
    assert_type(await Bank.balance(), int)
    await Bank.pay("1")  # wrong
    await bank.balance(1)  # wrong

@workflow
async def child(ticket: Ticket) -> float: return 0

@workflow(signals=[approve, stop])
async def parent(ticket: Ticket, tries: int) -> bytes:
    assert_type(await pay("a", cents=1), str)
    assert_type(await pay.options(timeout=5)("a", 1), str)
    assert_type(await count("a"), int)
    assert_type(await child(ticket), float)
    assert_type(await (await child.options(id="c").start(ticket)), float)
    assert_type(await approve.receive(timeout="2 days"), Ticket | None)
    assert_type(await stop.receive(), bool | None)
    assert_type(await step("pay", lambda: pay("a", 1)), str)
    assert_type(await step("count", lambda: 1), int)
    await pay(1, 1)  # wrong
    await pay("a")  # wrong
    await pay.options(timeout=5)("a", "1")  # wrong
    await count(1)  # wrong
    pay.options(timeut=5)  # wrong
    await child("ticket")  # wrong
    await child.start()  # wrong
    approve.on(len)  # wrong
    return b""

async def call(client: Client) -> None:
    run = await client.start(parent, Ticket(), 1, id="a", signal=(approve, Ticket()))
    assert_type(run, Run[bytes])
    assert_type(await run.result(), bytes)
    assert_type(await client.execute(child, Ticket()), float)
    assert_type(await client.run("a", child).result(), float)
    assert_type(await client.start("by name", 1, 2), Run[Any])
    await run.signal(approve, Ticket())
    await run.signal(stop)
    await run.signal("by name", 1)
    await client.start(parent, "ticket", 1)  # wrong
    await client.start(parent, Ticket())  # wrong
    await client.start(child, Ticket(), 1)  # wrong
    await client.execute(child, 1)  # wrong
    await run.signal(approve, "yes")  # wrong
    await run.signal(approve)  # wrong
    await run.signal(stop, "now")  # wrong

def call_blocking(client: SyncClient) -> None:
    run = client.start(child, Ticket(), deadline=5)
    assert_type(run.fork().result(), float)
    assert_type(next(client.runs()).id, str)
    client.execute(child, 1)  # wrong
    run.signal(approve, "yes")  # wrong
"""


def test_wrong_arguments_are_type_errors_and_results_are_inferred(tmp_path):
    (path := tmp_path / "program.py").write_text(PROGRAM)
    checked = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", path],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    errors = {int(line) for line in re.findall(r"program\.py:(\d+): error", checked.stdout)}
    wrong = {n for n, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert errors == wrong, checked.stdout + checked.stderr
