"""Installs a conda-forge package into a folder, with neither conda nor root."""

import asyncio
import fcntl
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from retoma._shared.errors import RetomaError


class FetchError(RetomaError):
    """A package could not be installed from conda-forge."""


def is_fetched(prefix: Path) -> bool:
    return (prefix / ".complete").exists()


def fetch(spec: str, prefix: Path) -> None:
    """Make `prefix` hold the package `spec`. Safe to interrupt, and to call from many processes."""
    if is_fetched(prefix):
        return
    if importlib.util.find_spec("rattler") is None:
        raise FetchError("py-rattler is missing: install Retoma with its `embedded` extra")
    print(f"Fetching {spec} from conda-forge into {prefix} (only once)", file=sys.stderr)
    # A process of its own, since the caller may be inside an event loop and have a strict umask.
    result = subprocess.run(
        [sys.executable, "-P", __file__, spec, prefix],
        capture_output=True,
        errors="replace",
        umask=0o022,
    )
    if not is_fetched(prefix):
        reason = result.stderr.strip() or f"exit status {result.returncode}"
        raise FetchError(f"fetching {spec} from conda-forge into {prefix} failed: {reason}")


async def _install(spec: str, prefix: Path, downloads: Path) -> None:
    import rattler

    records = await rattler.solve(
        ["conda-forge"],
        [spec],
        gateway=rattler.Gateway(cache_dir=downloads / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=downloads / "packages", show_progress=False)


def _main(spec: str, prefix: Path) -> None:
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{prefix}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if is_fetched(prefix):
            return
        # Packages embed their prefix, so they are installed in place and marked when whole.
        shutil.rmtree(prefix, ignore_errors=True)
        prefix.mkdir()
        with tempfile.TemporaryDirectory(dir=prefix) as downloads:
            asyncio.run(_install(spec, prefix, Path(downloads)))
        (prefix / ".complete").touch()


if __name__ == "__main__":
    try:
        _main(sys.argv[1], Path(sys.argv[2]))
    except Exception as error:
        sys.exit(str(error))
    os._exit(0)  # rattler's threads may outlive the interpreter's shutdown
