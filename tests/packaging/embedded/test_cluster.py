import os
import platform
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import asyncpg
import psutil
import pytest

from retoma_server import embedded
from retoma_server.embedded import EmbeddedPostgres, EmbeddedPostgresError
from retoma_server.embedded.account import Account
from retoma_server.embedded.binaries import FETCHED_MAJOR, SOURCE_VARIABLE, find_binaries
from tests.support.postgres import drop_database, new_database, temporary_postgres

OWNER = """
import os, shutil, sys
from retoma_server.embedded import EmbeddedPostgres

if "--unprivileged" in sys.argv and os.geteuid() == 0:
    sys.executable = shutil.which("python3", path=os.defpath)  # root's own may be out of reach
    os.setgroups([]), os.setgid(65534), os.setuid(65534)
postgres = EmbeddedPostgres(sys.argv[1]).start()
if "--fork" not in sys.argv or os.fork():
    print(postgres.pid, postgres.url, flush=True)
sys.stdin.read()
"""


async def query(url, sql):
    connection = await asyncpg.connect(url)
    try:
        return await connection.fetchval(sql)
    finally:
        await connection.close()


@contextmanager
def owner_process(data_dir, *flags, **options):
    command = [sys.executable, "-c", OWNER, data_dir, *flags]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes, **options) as owner:
        pid, url = owner.stdout.readline().split()
        yield owner, int(pid), url


def family(pid):
    supervisor = psutil.Process(pid).parent()
    return [supervisor, *supervisor.children(recursive=True)]


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_until_gone(processes):
    deadline = time.monotonic() + 30
    while left := [process for process in processes if alive(process)]:
        assert time.monotonic() < deadline, left
        time.sleep(0.02)


@pytest.fixture(scope="module")
def data_dir():
    """A stopped cluster, deep in a private home with an awkward name."""
    with tempfile.TemporaryDirectory() as home:
        path = Path(home) / "José's $project" / ".retoma"
        EmbeddedPostgres(path).start().stop()
        yield path
        EmbeddedPostgres(path).start().stop()
        assert Path(home).stat().st_mode & 0o777 == 0o700


async def test_is_private_and_durable(data_dir):
    with EmbeddedPostgres(data_dir, settings={"max_connections": 17}) as postgres:
        for name, value in [
            ("fsync", "on"),
            ("synchronous_commit", "on"),
            ("listen_addresses", "127.0.0.1"),
            ("unix_socket_directories", ""),
            ("server_encoding", "UTF8"),
            ("max_connections", "17"),
        ]:
            assert await query(postgres.url, f"SHOW {name}") == value
        assert await query(postgres.url, "SELECT current_database()") == "retoma"
        with pytest.raises(asyncpg.InvalidPasswordError):
            await asyncpg.connect(postgres.url, password="wrong")
        assert psutil.Process(postgres.pid).uids().effective != 0
        assert (data_dir / "password").stat().st_mode & 0o077 == 0
        processes = family(postgres.pid)
    assert not any(map(alive, processes))


@pytest.mark.parametrize("ending", ["stop", "crash", "kill", "kill_supervisor"])
async def test_keeps_data_and_address_across_a_restart(data_dir, ending):
    with EmbeddedPostgres(data_dir) as postgres:
        url, processes = postgres.url, family(postgres.pid)
        await query(url, f"CREATE TABLE before_{ending} AS SELECT 42")
        if ending.startswith("kill"):
            os.kill(postgres.pid if ending == "kill" else processes[0].pid, signal.SIGKILL)
        else:
            getattr(postgres, ending)()
        wait_until_gone(processes[:2] if ending == "kill" else processes)
        postgres.start()
        assert await query(url, f"TABLE before_{ending}") == 42
        assert ("automatic recovery" in postgres.log_path.read_text()) == (ending != "stop")


@pytest.mark.parametrize("flags", [[], ["--fork"]])
def test_ends_when_its_owner_is_killed(data_dir, flags):
    with owner_process(data_dir, *flags) as (owner, pid, _):
        processes, forks = family(pid), psutil.Process(owner.pid).children()
        owner.kill()
        wait_until_gone(processes)
    wait_until_gone(forks)  # a fork holds the directory's lock until its input ends


async def test_starts_straight_after_its_owner_is_killed(data_dir):
    with owner_process(data_dir) as (owner, _, url):
        await query(url, "CREATE TABLE orphaned AS SELECT 7")
        owner.kill()
    with EmbeddedPostgres(data_dir) as postgres:
        assert await query(postgres.url, "TABLE orphaned") == 7


async def test_refuses_a_second_start(data_dir):
    with EmbeddedPostgres(data_dir) as postgres:
        with pytest.raises(EmbeddedPostgresError, match=f"in use by process {os.getpid()}"):
            EmbeddedPostgres(data_dir).start()
        with pytest.raises(EmbeddedPostgresError, match="already running"):
            postgres.start()
        assert await query(postgres.url, "SELECT 1") == 1


def test_names_a_taken_port(data_dir):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(EmbeddedPostgresError, match=f"Port {port} .* taken"):
            EmbeddedPostgres(data_dir, port=port).start()


def test_names_a_bad_setting(data_dir):
    with pytest.raises(EmbeddedPostgresError, match=r"unrecognized .* \"fsink\""):
        EmbeddedPostgres(data_dir, settings={"fsink": "on"}).start()


def test_names_a_data_directory_that_is_a_file(tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(EmbeddedPostgresError, match="must be a folder"):
        EmbeddedPostgres(tmp_path / "file").start()
    assert (tmp_path / "file").read_text() == "mine"


def test_names_the_version_that_made_the_data(tmp_path, monkeypatch):
    monkeypatch.setenv(SOURCE_VARIABLE, "installed")
    (tmp_path / "cluster").mkdir()
    (tmp_path / "cluster" / "PG_VERSION").write_text("99\n")
    with pytest.raises(EmbeddedPostgresError, match="made by Postgres 99"):
        EmbeddedPostgres(tmp_path).start()


def test_explains_when_there_are_no_binaries(tmp_path, monkeypatch):
    monkeypatch.setenv(SOURCE_VARIABLE, "fetched")
    monkeypatch.setenv("RETOMA_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "rattler", None)
    with pytest.raises(EmbeddedPostgresError, match=r"15 or newer.*`embedded` extra"):
        EmbeddedPostgres(tmp_path).start()
    monkeypatch.setenv(SOURCE_VARIABLE, "fetchd")
    with pytest.raises(EmbeddedPostgresError, match=f"{SOURCE_VARIABLE} is 'fetchd'"):
        EmbeddedPostgres(tmp_path).start()


async def test_runs_for_a_normal_user():
    with tempfile.TemporaryDirectory() as home:
        shutil.copytree(Path(embedded.__file__).parents[1], Path(home) / "retoma_server")
        if os.geteuid() == 0:
            os.chown(home, 65534, 65534)
        with owner_process(f"{home}/data", "--unprivileged", cwd=home) as (owner, pid, url):
            assert psutil.Process(pid).uids() == psutil.Process(owner.pid).uids()
            assert await query(url, "SELECT 1") == 1
            processes = family(pid)
        wait_until_gone(processes)


@pytest.mark.timeout(600)  # the first run downloads Postgres
async def test_runs_fetched_binaries(monkeypatch):
    monkeypatch.setenv(SOURCE_VARIABLE, "fetched")
    with temporary_postgres() as postgres:
        assert (await query(postgres.url, "SHOW server_version")).startswith(f"{FETCHED_MAJOR}.")
        url = await new_database(postgres)
        await query(url, "CREATE TABLE kept AS SELECT 5")
        postgres.crash()
        monkeypatch.delenv(SOURCE_VARIABLE)  # the data's version now decides
        postgres.start()
        copy = await new_database(postgres, template=url)
        await drop_database(postgres, url)
        assert await query(copy, "TABLE kept") == 5


@pytest.mark.skipif(
    os.geteuid() != 0 or platform.libc_ver()[0] != "glibc", reason="only root changes user"
)
def test_starts_without_running_fork_handlers(tmp_path):
    """Those of gRPC can crash a fork of a process that is serving. This one always does."""
    code = """
import ctypes, sys
from retoma_server.embedded import EmbeddedPostgres
libc = ctypes.CDLL(None)
libc["__register_atfork"](None, None, libc.abort, None)
EmbeddedPostgres(sys.argv[1]).start().stop()
"""
    binaries = find_binaries(Account.for_cluster(tmp_path / "cluster"), None)
    env = os.environ | {"RETOMA_POSTGRES_BINARIES": str(binaries)}
    subprocess.run([sys.executable, "-c", code, tmp_path], env=env, check=True)
