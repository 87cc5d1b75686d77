"""Generate the Python stubs from `proto/`, or with `--check` fail if they are out of date.

Run it through `make proto`, which supplies the oldest supported grpcio and protobuf.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
PROTOS = ROOT / "proto"
SDK = ROOT / "worker_sdk"
PLUGINS = ROOT / ".tools" / "hints" / "bin"
STUBS = "retoma/v1/*_pb2*.py*"


def read_stubs(root: Path) -> dict[Path, bytes]:
    return {path.relative_to(root): path.read_bytes() for path in root.glob(STUBS)}


def protoc(*arguments: str | Path) -> None:
    command = [sys.executable, "-m", "grpc_tools.protoc", f"--proto_path={PROTOS}", *arguments]
    if status := subprocess.run(command).returncode:
        sys.exit(status)


def generate() -> dict[Path, bytes]:
    protos = sorted(PROTOS.rglob("*.proto"))
    services = [path for path in protos if "\nservice " in path.read_text(encoding="utf-8")]
    with tempfile.TemporaryDirectory() as out:
        protoc(
            f"--plugin={PLUGINS / 'protoc-gen-mypy'}",
            f"--python_out={out}",
            f"--mypy_out=quiet:{out}",
            *protos,
        )
        if services:
            protoc(
                f"--plugin={PLUGINS / 'protoc-gen-mypy_grpc'}",
                f"--grpc_python_out={out}",
                f"--mypy_grpc_out=quiet:{out}",
                *services,
            )
        return read_stubs(Path(out))


def main() -> None:
    wanted, present = generate(), read_stubs(SDK)
    stale = sorted(name for name in wanted | present if wanted.get(name) != present.get(name))
    if stale and "--check" in sys.argv:
        sys.exit(f"Out of date with proto/: {', '.join(map(str, stale))}. Run `make proto`.")
    for name in stale:
        if name in wanted:
            (SDK / name).write_bytes(wanted[name])
        else:
            (SDK / name).unlink()


if __name__ == "__main__":
    main()
