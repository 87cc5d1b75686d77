"""Chooses the user that runs Postgres, which refuses to run as root."""

import os
import pwd
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

_CONVENTIONAL_NOBODY = 65534
# With `user=`, subprocess makes a full fork, in which gRPC's fork handlers can crash the child.
_SWITCH_USER = """
import os, sys
try:
    os.setgroups([])
    os.setgid(int(sys.argv[2]))
    os.setuid(int(sys.argv[1]))
    os.execv(sys.argv[3], sys.argv[3:])
except OSError as error:
    sys.exit(f"{sys.argv[3]}: {error}")
"""


@dataclass(frozen=True)
class Account:
    """Names the user to switch to. Without ids, Postgres runs as the current user."""

    uid: int | None = None
    gid: int | None = None

    @classmethod
    def for_cluster(cls, cluster: Path) -> "Account":
        if os.geteuid() != 0:
            return cls()
        if cluster.exists() and (owner := cluster.stat()).st_uid != 0:
            return cls(owner.st_uid, owner.st_gid)
        for name in ("postgres", "nobody"):
            with suppress(KeyError):
                entry = pwd.getpwnam(name)
                return cls(entry.pw_uid, entry.pw_gid)
        return cls(_CONVENTIONAL_NOBODY, _CONVENTIONAL_NOBODY)

    def give(self, directory: Path) -> None:
        """Hand over a tree that root has made or copied."""
        if self.uid is None or self.gid is None or directory.stat().st_uid == self.uid:
            return
        # The top goes last: the account cannot alter the tree meanwhile, and a cut-off run resumes.
        for path in [*directory.rglob("*"), directory]:
            os.chown(path, self.uid, self.gid, follow_symlinks=False)

    @contextmanager
    def reach(self, directory: Path) -> Iterator[tuple[str, list[int]]]:
        """Yield a name by which the account can open `directory`, and descriptors to pass on.

        On Linux an inherited descriptor leads straight to the directory, so a private parent
        such as /root neither stands in the way nor has to be opened up.
        """
        if self.uid is None or not os.path.isdir("/proc/self/fd"):
            yield str(directory), []
            return
        descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
        try:
            yield f"/proc/self/fd/{descriptor}", [descriptor]
        finally:
            os.close(descriptor)

    def run(
        self, command: Sequence[str | Path], *, stdin: str = "", pass_fds: Sequence[int] = ()
    ) -> subprocess.CompletedProcess[str]:
        if self.uid is not None:
            ids = str(self.uid), str(self.gid)
            command = [sys.executable, "-I", "-S", "-c", _SWITCH_USER, *ids, *command]
        return subprocess.run(
            command,
            input=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            cwd="/",
            env=postgres_environment(),
            pass_fds=pass_fds,
        )


def postgres_environment() -> dict[str, str]:
    """Return the variables that Postgres needs to load, with no PG* settings and no secrets."""
    kept = ("PATH", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH")
    return {name: os.environ[name] for name in kept if name in os.environ} | {"LC_ALL": "C"}
