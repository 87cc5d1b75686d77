"""Node 22 from conda-forge, and the npm packages that `npm/` pins, fetched once into `.tools/`.

After a change to `npm/package.json`, run this there:

    npm install --package-lock-only --omit-lockfile-registry-resolved
"""

import asyncio
import fcntl
import hashlib
import os
import shutil
import subprocess
from contextlib import asynccontextmanager
from pathlib import Path

from retoma_server.embedded import conda
from tests.support.tools import TOOLS

PINS = Path(__file__).with_name("npm")
PREFIX = TOOLS / "node22"


def _environment():
    return os.environ | {"PATH": f"{PREFIX / 'bin'}{os.pathsep}{os.environ['PATH']}"}


def installed_packages() -> Path:
    """Return the `node_modules` folder. Safe to interrupt, and to call from many processes."""
    conda.fetch("nodejs 22.*", PREFIX)
    digest = hashlib.sha256((PINS / "package-lock.json").read_bytes()).hexdigest()[:12]
    folder = TOOLS / f"npm-{digest}"
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / ".complete").exists():
            shutil.copytree(PINS, folder, dirs_exist_ok=True)
            command = [PREFIX / "bin/npm", "ci", "--ignore-scripts", "--no-audit", "--no-fund"]
            subprocess.run(command, cwd=folder, env=_environment(), check=True)
            (folder / ".complete").touch()
    return folder / "node_modules"


class Node:
    """Runs Node in a folder from which the packages can be imported."""

    def __init__(self, folder: Path, packages: Path):
        self.folder = folder
        (folder / "node_modules").symlink_to(packages)
        shutil.copy(PINS / "package.json", folder)

    @asynccontextmanager
    async def started(self, *args):
        process = await asyncio.create_subprocess_exec(
            *(PREFIX / "bin/node", *args),
            cwd=self.folder,
            env=_environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            limit=2**24,
        )
        try:
            yield process
        finally:
            if process.returncode is None:
                process.kill()
            await process.communicate()

    async def run(self, *args):
        """Return the output of a program, which must succeed."""
        async with self.started(*args) as process:
            output = (await process.stdout.read()).decode()
            assert await process.wait() == 0, output
        return output
