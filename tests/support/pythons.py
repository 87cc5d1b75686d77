"""Interpreters to test on: from PATH or pyenv, else from conda-forge into `.tools/`.

`python -m tests.support.pythons 3.14` prints the interpreter's path.
"""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from retoma_server.embedded import conda
from tests.support.tools import TOOLS


def interpreter(version: str) -> Path:
    for path in _installed(version):
        # A pyenv shim is on PATH even for a version that it will not run.
        if subprocess.run([path, "-c", ""], capture_output=True).returncode == 0:
            return path
    prefix = TOOLS / f"python{version}"
    # The build with a GIL, for which every dependency has wheels.
    build = f" *_cp{version.replace('.', '')}" if int(version.split(".")[1]) >= 13 else ""
    conda.fetch(f"python {version}.*{build}", prefix)
    return prefix / "bin" / f"python{version}"


def _installed(version: str) -> Iterator[Path]:
    if found := shutil.which(f"python{version}"):
        yield Path(found)
    if shutil.which("pyenv"):
        root = subprocess.check_output(["pyenv", "root"], text=True).strip()
        yield from sorted(Path(root).glob(f"versions/{version}.*[0-9]/bin/python{version}"))


if __name__ == "__main__":
    print(interpreter(sys.argv[1]))
