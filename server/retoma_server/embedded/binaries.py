"""Finds Postgres's programs on this machine, or fetches them."""

import glob
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from retoma_server.embedded import conda
from retoma_server.embedded.account import Account
from retoma_server.embedded.errors import EmbeddedPostgresError

SOURCE_VARIABLE = "RETOMA_POSTGRES_BINARIES"
OLDEST_MAJOR = 15
FETCHED_MAJOR = 18

_USUAL_FOLDERS = (
    "/usr/lib/postgresql/*/bin",
    "/usr/pgsql-*/bin",
    "/usr/libexec/postgresql*",
    "/opt/homebrew/opt/postgresql*/bin",
    "/usr/local/opt/postgresql*/bin",
    "/home/linuxbrew/.linuxbrew/opt/postgresql*/bin",
    "/Applications/Postgres.app/Contents/Versions/*/bin",
    "/usr/local/pgsql/bin",
)


def find_binaries(account: Account, major: int | None) -> Path:
    """Return a folder with `initdb` and `postgres`, of version `major` if one is given.

    RETOMA_POSTGRES_BINARIES narrows the search to `installed`, `fetched` or one folder.
    """
    source = os.environ.get(SOURCE_VARIABLE) or "auto"
    if source not in ("auto", "installed", "fetched") and not os.path.isdir(source):
        raise EmbeddedPostgresError(
            f"{SOURCE_VARIABLE} is {source!r}. Set it to auto, installed, fetched or the folder "
            "that holds `initdb` and `postgres`."
        )
    findings = []
    try:
        for folder in _candidates(source, major):
            found = _major_version(folder, account)
            if found is None:
                findings.append(f"{folder} has no `initdb` and `postgres` that {_who(account)} run")
            elif found == major or (major is None and found >= OLDEST_MAJOR):
                return folder
            else:
                findings.append(f"{folder} holds Postgres {found}")
    except conda.FetchError as error:
        findings.append(str(error))
    found_instead = "; ".join(findings) or "none is installed"
    if major is None:
        raise EmbeddedPostgresError(
            f"Postgres {OLDEST_MAJOR} or newer is needed, but {found_instead}. Install it with "
            f"your package manager, or set {SOURCE_VARIABLE} to the folder of its programs."
        )
    raise EmbeddedPostgresError(
        f"The data directory was made by Postgres {major} and opens with no other version, but "
        f"{found_instead}. Install Postgres {major}, or start afresh in another data directory."
    )


def _who(account: Account) -> str:
    return "you can" if account.uid is None else f"the unprivileged user {account.uid} can"


def _candidates(source: str, major: int | None) -> Iterator[Path]:
    if source not in ("auto", "installed", "fetched"):
        yield Path(source).resolve()
    if source in ("auto", "installed"):
        yield from _installed()
    if source in ("auto", "fetched"):
        major = major or FETCHED_MAJOR
        prefix = _cache_directory() / f"postgresql-{major}"
        conda.fetch(f"postgresql {major}.*", prefix)
        yield prefix / "bin"


def _installed() -> list[Path]:
    folders = os.get_exec_path()
    if pg_config := shutil.which("pg_config"):
        with suppress(OSError):
            answer = subprocess.run([pg_config, "--bindir"], capture_output=True, text=True)
            folders += answer.stdout.splitlines()
    for pattern in _USUAL_FOLDERS:
        folders += sorted(glob.glob(pattern), reverse=True)
    # Following links finds the real installation behind a lone link on PATH.
    programs = (os.path.realpath(os.path.join(folder, "postgres")) for folder in folders)
    return list(dict.fromkeys(Path(path).parent for path in programs if os.path.isfile(path)))


def _major_version(folder: Path, account: Account) -> int | None:
    if not os.path.isfile(folder / "initdb"):
        return None
    try:
        answer = account.run([folder / "postgres", "--version"]).stdout
    except OSError:
        return None
    match = re.search(r"\(PostgreSQL\) (\d+)", answer)
    return int(match[1]) if match else None


def _cache_directory() -> Path:
    if chosen := os.environ.get("RETOMA_CACHE_DIR"):
        return Path(chosen).resolve()
    if os.geteuid() == 0:
        return Path("/var/cache/retoma")  # root's home is closed to the user that runs Postgres
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "retoma"
