"""What only a real process shows: pipes, exit statuses, signals and what gets imported."""

import asyncio
import json
import signal
import socket
import sys

import pytest

from retoma_server.cli.apps import load_apps
from tests.support.processes import RETOMA, free_port, run_cli
from tests.support.waiting import until_explained
from tests.surfaces.cli import app

pytestmark = pytest.mark.slow

WORKFLOW = "from retoma import workflow\n@workflow\nasync def hello() -> int:\n    return 1\n"


async def test_a_pipe_in_utf16_and_a_terminal_in_ascii(served):
    await served.worker(app, build="one")
    done = await run_cli(
        *("start", "echo", "-", "--wait", "--address", served.main.address, "--patience", 30),
        stdin='"Zoë 🙂"\r\n'.encode("utf-16"),
        env={"PYTHONIOENCODING": "ascii"},
    )
    assert done.json == "Zoë 🙂"


async def test_waiting_says_that_nobody_polls_and_ctrl_c_leaves_the_run(served, processes):
    await served.worker(app, build="one")
    env = {"RETOMA_ADDRESS": served.main.address, "RETOMA_PATIENCE": 30}
    waiting = await processes.program(*RETOMA, "start", "ecko", "--id", "a", "--wait", env=env)
    await waiting.until_logged("Did you mean 'echo'?")
    waiting.send(signal.SIGINT)
    assert await waiting.wait() == 130
    assert waiting.log.endswith("The run goes on: see `retoma show a`.\n")
    assert (await served.client.run("a").describe()).status == "running"


async def test_follow_prints_what_happens_and_ends_with_the_run(served, processes):
    await served.worker(app, build="one")
    await until_explained(run := await served.client.start(app.asks), "signal")
    env = {"RETOMA_ADDRESS": served.main.address, "RETOMA_PATIENCE": 30}
    text = await processes.program(*RETOMA, "show", run.id, "--follow", env=env)
    lines = await processes.program(*RETOMA, "show", run.id, "-f", "--json", env=env)
    await text.until_logged("timeout 2d")
    await lines.until_logged('"timer"')
    await run.signal(app.answer, 7)
    assert (await text.wait(), await lines.wait()) == (0, 0)
    assert text.log.count("signal answer  ") == 1
    assert text.log.splitlines()[-1].startswith("Completed after")
    rows = [json.loads(line) for line in lines.log.splitlines()]
    assert [(row["kind"], row.get("state")) for row in rows] == [
        ("created", None),
        ("timer", "open"),
        ("signal", None),
        ("timer", "cancelled"),
        ("closed", "completed"),
    ]


async def test_each_mistake_gets_one_message_and_leaves_nothing(tmp_path):
    (tmp_path / "broken.py").write_text("import no_such_package\n")
    (tmp_path / "empty.py").touch()
    nowhere = f"127.0.0.1:{free_port()}"
    database = f"postgresql://me:hunter2@{nowhere}/db"
    ports = ["--port", 0, "--http-port", 0]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        cases = {
            f"cannot reach a Retoma server at {nowhere}": ["runs", "--address", nowhere],
            f"the database at {nowhere}/db cannot": ["server", "--database-url", database, *ports],
            f"port {port} on 127.0.0.1 is in use": ["dev", "--port", port],
            'broken.py", line 1, in <module>': ["dev", "broken.py", *ports],
            "there is nothing to run": ["dev", "empty.py", *ports],
            "there is no module absent": ["worker", "absent.app"],
            "--lease 'soon' is not a duration": ["server", "--lease", "soon"],
            "strat": ["strat"],
        }
        runs = await asyncio.gather(*(run_cli(*words, cwd=tmp_path) for words in cases.values()))
    for message, done in zip(cases, runs, strict=True):
        assert done.status in (1, 2), done
        assert done.err.startswith("error: "), done
        assert message in done.err
        assert "retoma_server" not in done.err
        assert "hunter2" not in done.err
    assert not (tmp_path / ".retoma").exists()


async def test_workers_and_clients_do_not_import_the_server():
    code = (
        "import sys; from retoma_server.cli.commands import listing, run_control, starting, work;"
        "print(*(m for m in sys.modules if m.startswith(('aiohttp', 'asyncpg', 'jsonschema_rs',"
        "'retoma_server.engine', 'retoma_server.api'))))"
    )
    done = await run_cli("-c", code, program=[sys.executable])
    assert (done.status, done.out.strip()) == (0, "")


@pytest.fixture
def imports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    yield
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in str(vars(module).get("__file__")):
            del sys.modules[name]


@pytest.mark.usefixtures("imports")
def test_a_file_is_imported_once_and_under_any_name(tmp_path):
    (package := tmp_path / "src" / "shop").mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "flows.py").write_text(WORKFLOW)
    (package / "main.py").write_text("from .flows import hello\n")
    flows, main, by_name = load_apps(["src/shop/flows.py", "src/shop/main.py", "shop.flows"])
    assert flows.hello is main.hello is by_name.hello

    for name in ("json.py", "my app.v2.py"):
        (tmp_path / name).write_text(WORKFLOW + "if __name__ == '__main__':\n    1 / 0\n")
        assert load_apps([name])[0].hello.name == "hello"
    assert sys.modules["json"] is json
