"""`python -m tests.histories.record NAME` records this version's histories and database."""

import asyncio
import gzip
import json
import os
import re
import socket
import subprocess
import sys
import traceback
from pathlib import Path
from time import monotonic
from unittest.mock import patch
from urllib.parse import urlsplit

import asyncpg

from retoma._worker import histories
from tests.histories import scenario
from tests.histories.app import SOON
from tests.histories.recordings import DUMP, ENDINGS, HERE, HISTORIES, RESULTS, STATUSES, TOKEN
from tests.support.cluster import Cluster
from tests.support.postgres import temporary_postgres

# What only psql understands, and a setting that Postgres 15 and 16 lack.
_UNPORTABLE = re.compile(r"^(\\(un)?restrict |SET transaction_timeout |-- Dumped ).*\n", re.M)


async def record(url: str) -> dict[str, bytes]:
    """The recording's files, by name."""
    async with Cluster(url) as cluster:
        server = await cluster.server(auth=True, bootstrap_tokens=f"keeper:admin:{TOKEN}")
        client = cluster.client = await cluster.connect(server, token=TOKEN)
        await scenario.play(cluster)
        began = monotonic()
        await scenario.play_what_is_soon_due(client)
        statuses = {run.id: run.status async for run in client.runs()}
        files = {STATUSES: json.dumps(statuses, indent=2, sort_keys=True) + "\n"}
        for id in statuses:
            history = await histories.fetch(client._connection, id)
            files[f"{HISTORIES}/{id}.json"] = histories.dumps(history)
        # As a backup is taken: while the server and the worker hold leases and work.
        files[DUMP] = await _dump(url)
        if monotonic() - began >= SOON:
            sys.exit("Timers came due before the dump was taken. Record on a quieter machine.")
    expected = dict.fromkeys(RESULTS, "completed") | ENDINGS
    expected |= {id: "running" for id in expected if id.startswith("open-")}
    if wrong := statuses.items() ^ expected.items():
        sys.exit(f"The runs and their expected statuses differ: {sorted(wrong)}")
    return {name: text.encode() for name, text in files.items()}


async def _dump(url: str) -> str:
    connection = await asyncpg.connect(url)
    programs = await connection.fetchval("SELECT setting FROM pg_config WHERE name = 'BINDIR'")
    await connection.close()
    command = [f"{programs}/pg_dump", "--schema=retoma", "--inserts", "--encoding=UTF8", "-Ox", url]
    return _UNPORTABLE.sub("", (await asyncio.to_thread(subprocess.check_output, command)).decode())


def _without_folders(stack, format=traceback.StackSummary.format):
    return [re.sub(r'File "[^"]*/', 'File "', entry) for entry in format(stack)]


def _refuse_leaks(files: dict[str, bytes], url: str) -> None:
    private = [f"{socket.gethostname()}-{os.getpid()}", urlsplit(url).password]
    private += [f"{path}/" for path in (HERE.parents[1], Path.home(), sys.prefix, sys.base_prefix)]
    for name, data in files.items():
        bodies = [bytes.fromhex(each.decode()) for each in re.findall(rb"'\\x([0-9a-f]*)'", data)]
        for text in private:
            if any(text.encode() in each for each in (data, *bodies)):
                sys.exit(f"{name} would hold {text!r}, so nothing was written.")


def main() -> None:
    if len(sys.argv) != 2 or not re.fullmatch(r"[0-9A-Za-z][\w.-]*", sys.argv[1]):
        sys.exit("Name the recording after its version: python -m tests.histories.record 1.2.0")
    folder = HERE / sys.argv[1]
    if folder.exists():
        sys.exit(f"{folder} exists, and a recording is kept for good. Choose another name.")
    with temporary_postgres(fsync="off") as postgres:
        with (
            patch("socket.gethostname", lambda: "host"),
            patch("traceback.StackSummary.format", _without_folders),
        ):
            files = asyncio.run(record(postgres.url))
        _refuse_leaks(files, postgres.url)
    files[DUMP] = gzip.compress(files[DUMP], mtime=0)
    (folder / HISTORIES).mkdir(parents=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    print(f"Wrote {len(files)} files to {folder}")


if __name__ == "__main__":
    main()
