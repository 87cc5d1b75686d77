"""deploy/Dockerfile, carried out without Docker: each stage is a folder, and each RUN a process."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from tests.support.paths import ROOT
from tests.support.processes import environment

# Where the Dockerfile's own files go. Any other path would be the base image's.
_OWN_PATHS = re.compile(r"(?<![\w/.])/(opt/retoma|src|app)\b")


@dataclass
class Stage:
    root: Path
    workdir: Path
    env: dict = field(default_factory=dict)
    user: str = "root"
    entrypoint: list = field(default_factory=list)

    def rooted(self, text):
        return _OWN_PATHS.sub(lambda found: f"{self.root}{found[0]}", text)


def instructions():
    text = (ROOT / "deploy/Dockerfile").read_text().replace("\\\n", " ")
    return [line.split(" ", 1) for line in text.splitlines() if line and not line.startswith("#")]


def is_ignored(path):
    """The last pattern of .dockerignore that matches the path or a folder above it decides."""
    ignored = False
    for line in (ROOT / ".dockerignore").read_text().splitlines():
        if line and not line.startswith("#"):
            pattern = (
                re.escape(line.lstrip("!")).replace(r"\*\*/", "(.+/)?").replace(r"\*", "[^/]*")
            )
            if re.fullmatch(f"{pattern}(/.*)?", str(path)):
                ignored = not line.startswith("!")
    return ignored


def build(folder):
    """The last stage. Every stage is built at the same path, since a virtualenv cannot move."""
    root, name, stage = folder / "root", None, None
    for verb, rest in instructions():
        words = shlex.split(rest)
        if verb == "FROM":
            if stage is not None:
                root.rename(folder / name)
            root.mkdir()
            name, stage = words[-1], Stage(root, root)
        elif verb == "WORKDIR":
            stage.workdir = Path(stage.rooted(rest))
            stage.workdir.mkdir(parents=True)
        elif verb == "COPY" and words[0].startswith("--from="):
            source = folder / words[0].removeprefix("--from=") / words[1].lstrip("/")
            shutil.copytree(source, stage.rooted(words[2]), symlinks=True)
        elif verb == "COPY":
            for source in words[:-1]:
                _copy(Path(source), stage.workdir / words[-1])
        elif verb == "RUN":
            _run(stage, rest)
        elif verb == "ENV":
            for word in words:
                key, value = stage.rooted(word).split("=", 1)
                stage.env[key] = value.replace("$PATH", os.defpath)
        elif verb == "USER":
            stage.user = rest
        elif verb == "ENTRYPOINT":
            stage.entrypoint = json.loads(rest)
        else:
            assert verb in ("EXPOSE", "CMD"), f"teach this file the instruction {verb}"
    shutil.rmtree(folder / "build")
    return stage


def _copy(source, target):
    assert not is_ignored(source), f".dockerignore hides {source}"
    if (ROOT / source).is_file():
        shutil.copy(ROOT / source, target)
        return

    def hidden(parent, names):
        return [name for name in names if is_ignored(Path(parent, name).relative_to(ROOT))]

    shutil.copytree(ROOT / source, target, ignore=hidden)


def _run(stage, command):
    # Bytecode only makes starts quicker, and compiling all of it would double this step.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.defpath])
    env = environment({"PATH": path, "PIP_COMPILE": "false"})
    done = subprocess.run(
        stage.rooted(command),
        shell=True,
        cwd=stage.workdir,
        env=env,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, f"RUN {command}\n{done.stdout[-3000:]}{done.stderr[-3000:]}"
