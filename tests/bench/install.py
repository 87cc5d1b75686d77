"""Installs the peers, pinned, under `.tools/bench`, apart from Retoma's own dependencies."""

import platform
import shutil
import subprocess
import sys
from pathlib import Path

from .processes import ROOT, BenchError

PYTHON_PACKAGES = [
    "aiohttp==3.14.5",
    "asyncpg==0.32.0",
    "dbos==3.9.0",
    "granian==2.8.10",
    "py-rattler==0.30.0",
    "restate-sdk==1.5.5",
    "temporalio==1.38.0",
    "uvloop==0.24.0",
]
RESTATE_VERSION = "1.8.1"
TEMPORAL_CLI = "temporalio-cli==1.7.0"

_CPU = "arm64" if platform.machine() in ("arm64", "aarch64") else "x64"
# The binary's own package: the wrapper around it adds only a launcher and install analytics.
_RESTATE_PACKAGE = f"@restatedev/restate-server-{sys.platform}-{_CPU}"

TOOLS = ROOT / ".tools" / "bench"
RESULTS = TOOLS / "results.json"
LONG_RESULTS = TOOLS / "long.json"
PYTHON = TOOLS / "venv" / "bin" / "python"
RESTATE = TOOLS / "restate" / "node_modules" / _RESTATE_PACKAGE / "bin" / "restate-server"
TEMPORAL = TOOLS / "temporal" / "bin" / "temporal"

_INSTALL_FROM_CONDA_FORGE = """
import asyncio, sys, rattler

async def install(spec, prefix):
    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], [spec], virtual_packages=machine)
    await rattler.install(records, prefix, show_progress=False)

asyncio.run(install(*sys.argv[1:]))
"""


def install(engines):
    """Install what these engines need, unless it is there, and return the pins in use."""
    pins = []
    if set(engines) - {"retoma"}:
        uv = Path(sys.executable).with_name("uv")
        pins += _provide(
            "venv",
            PYTHON_PACKAGES,
            [uv, "venv", "--quiet", "--python", sys.executable, TOOLS / "venv"],
            [uv, "pip", "install", "--quiet", "--python", PYTHON, *PYTHON_PACKAGES],
        )
    if "restate" in engines:
        package = f"{_RESTATE_PACKAGE}@{RESTATE_VERSION}"
        quietly = ["--ignore-scripts", "--no-audit", "--no-fund", "--loglevel=error"]
        command = ["npm", "install", "--prefix", TOOLS / "restate", *quietly, package]
        pins += _provide("restate", [package], command)
    if "temporal" in engines:
        command = [PYTHON, "-c", _INSTALL_FROM_CONDA_FORGE, TEMPORAL_CLI, TOOLS / "temporal"]
        pins += _provide("temporal", [TEMPORAL_CLI], command)
    return pins


def _provide(name, pins, *commands):
    directory = TOOLS / name
    stamp, wanted = directory / "pins.txt", "\n".join([*pins, platform.python_version()])
    if stamp.exists() and stamp.read_text() == wanted:
        return pins
    print(f"Installing {', '.join(pins)}", file=sys.stderr)
    shutil.rmtree(directory, ignore_errors=True)
    TOOLS.mkdir(parents=True, exist_ok=True)
    remedy = "or leave that peer out with --systems"
    for command in commands:
        if not shutil.which(command[0]):
            raise BenchError(f"{command[0]} is needed for {directory}. Install it, {remedy}.")
        try:
            subprocess.run(command, stdout=sys.stderr, check=True, timeout=600)
        except subprocess.SubprocessError as error:
            raise BenchError(f"Could not install {directory}. Try again, {remedy}.") from error
    stamp.write_text(wanted)
    return pins
