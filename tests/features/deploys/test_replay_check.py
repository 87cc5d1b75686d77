"""`retoma replay` finds before a deploy what the deploy would do to open runs."""

import json

import pytest

from tests.features.deploys.deploying import until_retrying
from tests.features.workflows.histories import until_recorded
from tests.support.waiting import until_explained

pytestmark = pytest.mark.slow

APP = """
from pydantic import BaseModel
from retoma import Retry, Signal, activity, random, uuid4, workflow

class Refund(BaseModel):
    order: str
    # a field

refund, go = Signal("refund", Refund), Signal("go")

@activity(retry=Retry(attempts=None, first_delay=600))
async def transfer(*, source: str, target: str) -> None:
    raise ConnectionError

@workflow
async def paying() -> None:
    await transfer(source="buyer", target="seller")

@workflow(signals=[refund, go])
async def handling() -> None:
    refund.on(lambda it: None)
    await go.receive()

@workflow
async def drawing() -> str:
    # a draw
    reference = uuid4()
    await go.receive()
    return str(reference)

@workflow
async def taking(given: Refund) -> None: ...
"""
CHANGES = {
    "same": ("", ""),
    "reordered": ("source: str, target: str", "target: str, source: str"),
    "retyped": ("source: str,", "source: int,"),
    "field": ("# a field", "currency: str"),
    "draw": ("# a draw", "random().random()"),
}


@pytest.fixture
async def check(processes, tmp_path):
    """Opens a run of each kind, and returns what `retoma replay` says of a change."""
    for name, (old, new) in CHANGES.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "app.py").write_text(APP.replace(old, new))
    await processes.server()
    worker = await processes.worker("app.py", cwd=tmp_path / "same")
    client, order = processes.client(), {"order": "a"}
    await until_retrying(await client.start("paying", id="paying"))
    await until_explained(await client.start("drawing", id="drawing"), "signal 'go'")
    await until_recorded(
        await client.start("handling", id="handled", signal=("refund", order)), "signal"
    )
    unread = await client.start("handling", id="unread")
    await until_explained(unread, "signal 'go'")
    await client.schedule("yearly", "taking", order, cron="@yearly")
    await worker.terminate()
    await unread.signal("refund", order)
    await client.start("taking", order, id="queued")

    async def replay(change, *words):
        said = await processes.cli("replay", "app.py", "--json", *words, cwd=tmp_path / change)
        verdict = json.loads(said.out)
        assert said.status == bool(verdict["mismatches"])
        return [
            {it["source"]: it["message"] for it in verdict.get(part, ())}
            for part in ("mismatches", "notes")
        ]

    return replay


async def test_each_change_is_named_with_the_runs_that_it_reaches(check):
    assert await check("same") == [{}, {}]

    mismatches, notes = await check("reordered")
    assert not mismatches and "now transfer(target, source)" in notes["paying"]

    mismatches, _ = await check("field")
    assert set(mismatches) == {"handled", "unread", "queued", "schedule yearly"}
    assert all("currency" in message for message in mismatches.values())

    assert "random() and uuid4()" in (await check("draw"))[0].pop("drawing")
    assert set((await check("retyped"))[0]) == {"paying"}


async def test_an_export_has_what_is_outstanding(check, processes, tmp_path):
    for name in ("unread", "paying"):
        await processes.cli("export", name, "--output", tmp_path / f"saved/{name}.json")
    for change, name in (("field", "unread"), ("retyped", "paying")):
        mismatches, _ = await check(change, "--history", tmp_path / "saved")
        assert [source.rpartition("/")[2] for source in mismatches] == [f"{name}.json"]
