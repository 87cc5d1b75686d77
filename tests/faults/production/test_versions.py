"""Retoma works at both ends of the range that it allows for gRPC and protobuf."""

import sys
import tomllib

import pytest
import uv

from tests.faults.production import common
from tests.support.paths import ROOT
from tests.support.processes import run_cli

REQUIRED = [
    requirement
    for requirement in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "dependencies"
    ]
    if requirement.startswith(("grpcio", "protobuf"))
]
VERSIONS = "import grpc, google.protobuf as p; print(grpc.__file__, p.__file__)"


@pytest.mark.timeout(300)
@pytest.mark.programs
@pytest.mark.parametrize("resolution", ["lowest-direct", "highest"])
async def test_a_server_and_a_worker_run(processes, tmp_path, resolution):
    # The lowest that has a wheel for this Python, in front of what is installed.
    packages = tmp_path / "packages"
    install = ["pip", "install", "--python", sys.executable, "--target", packages]
    install += ["--only-binary", ":all:", "--resolution", resolution, *REQUIRED]
    installed = await run_cli(*install, program=[uv.find_uv_bin()])
    assert installed.status == 0, installed.err
    print(installed.err)
    env = {"PYTHONPATH": packages}
    loaded = await run_cli("-c", VERSIONS, program=[sys.executable], env=env)
    assert loaded.out.count(str(packages)) == 2

    await processes.server(env=env)
    await processes.worker(common.__name__, env=env)
    run = await processes.client().start(common.tally, 1, signal=(common.add, 21))
    assert await run.result() == [42]
    assert await run.query(common.seen) == [42]
