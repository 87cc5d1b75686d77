"""The tutorial's files and `retoma` commands work in the order in which it gives them."""

import re
import shlex
import sys

import pytest

from tests.support.paths import ROOT
from tests.support.processes import run_cli
from tests.support.waiting import until_explained

TEXT = (ROOT / "docs/tutorial.md").read_text()


@pytest.mark.slow
async def test_the_tutorial_pays_once_through_a_crash_and_passes_its_tests(processes, tmp_path):
    for name, code in re.findall(r"```python\n# (\S+)\n(.*?)```", TEXT, re.DOTALL):
        (tmp_path / name).write_text(code)
    said, serving = {}, None
    for line in re.findall(r"(?m)^retoma (.*)", TEXT):
        verb, *words = shlex.split(line)
        if verb == "dev":
            serving = await processes.dev(*words, "--lease", "2", cwd=tmp_path)
            continue
        if verb == "worker":  # the server of `retoma dev` stands for the container
            await processes.worker(*words, cwd=tmp_path)
            continue
        if verb == "signal":
            await serving.terminate()
            await serving.restart()
        done = await processes.cli(verb, *words, cwd=tmp_path)
        assert done.status == 0, done.err
        said[verb] = done.out
        if verb == "start":
            await until_explained(processes.client().run(words[-1]), "signal 'approve'")
    assert "Refund 4200 cents for A-1042?" in said["approvals"]
    assert "paid 4200 for A-1042" in said["show"]
    assert "fits" in said["replay"]

    tested = await run_cli("test_app.py", cwd=tmp_path, program=[sys.executable, "-m", "pytest"])
    assert "2 passed" in tested.out, tested.out
