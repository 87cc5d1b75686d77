"""Programs that tests and lint need: from PATH, else from conda-forge into `.tools/`.

`python -m tests.support.tools NAME` prints the program's path.
"""

import shutil
import sys
from pathlib import Path

from retoma_server.embedded import conda
from tests.support.paths import ROOT

TOOLS = ROOT / ".tools"


def program(name: str, *, package: str | None = None) -> Path:
    """Return the path of `name`, fetching the conda-forge `package` (by default `name`) once."""
    if found := shutil.which(name):
        return Path(found)
    package = package or name
    conda.fetch(package, TOOLS / package)
    path = TOOLS / package / "bin" / name
    if not path.exists():
        raise FileNotFoundError(f"conda-forge's {package} has no program named {name}")
    return path


if __name__ == "__main__":
    print(program(sys.argv[1]))
