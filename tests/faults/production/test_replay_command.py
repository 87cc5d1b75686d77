import asyncio
import json

import pytest

from retoma import InvalidArgument
from retoma._worker import histories
from tests.faults.production.test_changing_code import (
    build,
    careful,
    careless,
    first,
    go,
    old,
    waiting,
)
from tests.support.processes import run_cli

APP = """
from retoma import Signal, activity, workflow

@activity
async def {name}() -> str:
    open("an-activity-ran", "w")

@workflow
async def job() -> list[str]:
    done = [await {name}()]
    await Signal("go").receive()
    return [*done, await {name}()]

@workflow(pinned=True)
async def sticky(again: bool) -> None:
    await {name}()
"""


async def test_replay_export_and_builds(served, tmp_path):
    def cli(*words):
        env = {"RETOMA_ADDRESS": served.main.address, "RETOMA_PATIENCE": 30}
        return run_cli(*words, env=env, cwd=tmp_path)

    (tmp_path / "same.py").write_text(APP.format(name="first"))
    (tmp_path / "changed.py").write_text(APP.format(name="second"))
    await served.worker(old, first, *build("v1"), build="v1")
    await waiting(served.client, old, id="open")
    await waiting(served.client, "sticky", False, id="pinned")
    await (await served.client.start(old, id="ended", signal=go)).result()

    same, changed, builds, exported = await asyncio.gather(
        cli("replay", "same.py"),
        cli("replay", "changed.py", "--build", "v1", "--json"),
        cli("builds"),
        cli("export", "ended"),
    )
    assert (same.status, same.out.splitlines()) == (
        0,
        ["Passed over 1: pinned to build v1.", "The code fits 1 of 1 histories."],
    )
    assert changed.status == 1
    assert [each["source"] for each in json.loads(changed.out)["mismatches"]] == ["pinned", "open"]
    assert builds.out.splitlines()[1].split() == ["v1", "1", "1", "oldest", "run:", "pinned"]

    (tmp_path / "saved").mkdir()
    (tmp_path / "saved/ended.json").write_text(exported.out)
    offline = ("--address", served.main.http_url.removeprefix("http://"))  # no gRPC there
    same, changed = await asyncio.gather(
        cli("replay", "same.py", "--history", "saved", *offline),
        cli("replay", "changed.py", "saved/ended.json", *offline),
    )
    assert (same.status, changed.status) == (0, 1)
    assert "step 1 the history has activity first, but the code issued activity" in changed.out
    assert 'changed.py", line 10' in changed.out
    assert not (tmp_path / "an-activity-ran").exists()


async def test_a_renamed_workflow_fails_the_check_unless_another_app_has_it(served, tmp_path):
    def cli(*words):
        env = {"RETOMA_ADDRESS": served.main.address, "RETOMA_PATIENCE": 30}
        return run_cli(*words, env=env, cwd=tmp_path)

    (tmp_path / "app.py").write_text(APP.format(name="first").replace("job", "task"))
    await served.worker(old, first)
    await waiting(served.client, old, id="open")
    whole, partial, exported = await asyncio.gather(
        cli("replay", "app.py"),
        cli("replay", "app.py", "--partial"),
        cli("export", "open", "--output", "a/new/folder.json"),
    )
    assert whole.status == 1 and "open (job): The app has no workflow 'job'" in whole.out
    assert partial.status == 0 and "Passed over 1: the app has no workflow job" in partial.out
    assert exported.status == 0, exported.err
    assert histories.read(tmp_path / "a/new/folder.json").start.workflow == "job"


@pytest.fixture
async def history(served):
    await served.worker(old, first)
    run = await served.client.start(old, signal=go, labels={"city": "São Paulo 🌧"})
    await run.result()
    return await histories.fetch(served.client._connection, run.id)


async def test_a_history_survives_the_ways_that_people_save_it(history, tmp_path):
    path, text = tmp_path / "run.json", histories.dumps(history)
    pretty = json.dumps(json.loads(text), indent=2, ensure_ascii=False, sort_keys=True)
    for saved in (text, pretty.replace("\n", "\r\n")):
        for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"):
            path.write_bytes(saved.encode(encoding))
            assert histories.read(path) == history
    assert histories.mismatch(history, careful) is None
    assert "At step 1" in histories.mismatch(history, careless)


async def test_a_bad_file_is_refused_by_name(history, tmp_path):
    path, text = tmp_path / "run.json", histories.dumps(history)
    good = json.loads(text)
    for content, problem in [
        ("", "is not JSON"),
        (text[:-20], "is not JSON"),
        ("[" * 100_000, "is not JSON"),
        ("[]", "is not a Retoma history"),
        (good | {"version": 3}, "upgrade Retoma"),
        (good | {"execution": 7}, "is damaged"),
        (good | {"records": None}, "is damaged"),
        (good | {"records": [7]}, "is damaged"),
        (good | {"records": [{"turn": "x"}]}, "is damaged"),
        (good | {"records": good["records"][1:]}, "records are missing"),
        (good | {"records": good["records"][::2]}, "records are missing"),
    ]:
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        with pytest.raises(InvalidArgument, match=f"run.json .*{problem}"):
            histories.read(path)
    with pytest.raises(InvalidArgument, match="cannot be read"):
        histories.read(tmp_path / "missing.json")
