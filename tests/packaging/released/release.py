"""The source of an earlier release, taken from this repository's history."""

import subprocess

from tests.support.paths import ROOT

COMMIT = "5cd2621"  # 0.1.0


def unpack(folder):
    """Write the release's packages, migrations and protos into `folder`."""
    parts = ("worker_sdk", "server", "migrations", "proto", "buf.yaml")
    archive = subprocess.run(["git", "archive", COMMIT, *parts], cwd=ROOT, capture_output=True)
    assert archive.returncode == 0, f"{COMMIT} is not in this clone: run `git fetch --unshallow`"
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
