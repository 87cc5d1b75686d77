"""Installed outside the checkout, with none of the development tools, Retoma works."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import aiohttp
import pytest

from tests.support.paths import ROOT
from tests.support.processes import Processes, run_cli

UV = Path(sys.executable).with_name("uv")
NOBODY = 65534
AS_NOBODY = (
    f"import os, sys; os.setgroups([]); os.setgid({NOBODY}); os.setuid({NOBODY});"
    "os.execv(sys.argv[1], sys.argv[1:])"
)
APP = """
from retoma import activity, workflow

@activity
def shout(text: str) -> str:
    return text.upper()

@workflow
async def greet(name: str) -> str:
    return await shout(f"hello, {name}")
"""


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def wheel(folder):
    run(UV, "build", "--quiet", "--out-dir", folder, cwd=ROOT)  # by way of the source archive
    return str(next(folder.glob("*.whl")))


def git_url(folder):
    """A repository of the files as they are now, committed or not."""
    run("git", "init", "--quiet", folder / "source", cwd=folder)
    git = ["git", f"--git-dir={folder}/source/.git", f"--work-tree={ROOT}"]
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    run(*git, "add", ".", cwd=ROOT)
    run(*git, *author, "commit", "--quiet", "--no-verify", "--no-gpg-sign", "-m", "All", cwd=ROOT)
    return f"git+file://{folder}/source"


def install(source, folder, python):
    run(UV, "venv", "--quiet", "--no-project", "--python", python, "venv", cwd=folder)
    shutil.copy(ROOT / "constraints.txt", folder)
    wanted = ["-c", "constraints.txt", source(folder)]
    run(UV, "pip", "install", "--quiet", "--python", "venv/bin/python", *wanted, cwd=folder)
    return folder / "venv" / "bin" / "retoma"


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory(prefix="retoma-install-") as name:
        yield Path(name)


@pytest.mark.timeout(600)  # the first run downloads the dependencies
@pytest.mark.parametrize(("source", "unprivileged"), [(wheel, True), (git_url, False)])
async def test_dev_and_start_work(folder, source, unprivileged):
    switch_user = unprivileged and os.geteuid() == 0
    # Root's own Python may be out of another user's reach.
    python = shutil.which("python3", path=os.defpath) if switch_user else sys.executable
    retoma = [install(source, folder, python)]
    (folder / "app.py").write_text(APP)
    if switch_user:
        os.chown(folder, NOBODY, NOBODY)
        retoma = [sys.executable, "-c", AS_NOBODY, *retoma]
    options = {"program": retoma, "cwd": folder}
    async with Processes(None, folder) as processes:
        dev = await processes.dev("app.py", **options)
        start = ["start", "greet", '"you"', "--wait", "--address", dev.address, "--patience", 30]
        assert (await run_cli(*start, **options)).json == "HELLO, YOU"
        # The console's templates and assets are in the package too.
        async with aiohttp.request("GET", dev.http_url, raise_for_status=True) as response:
            assert "<html" in await response.text()
        assert await dev.terminate() == 0
