"""Creates, starts and stops the cluster in a data directory.

The data directory holds:

    cluster/       Postgres's own files; appears only once it is complete
    password       readable by its owner alone
    postgres.log   the log of the current start; postgres.log.old is that of the one before
    owner.lock     held by the Python process that started Postgres
    cluster.lock   inherited by every Postgres process, so free only when the last has gone
"""

import fcntl
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from retoma_server.embedded.account import Account, postgres_environment
from retoma_server.embedded.binaries import find_binaries
from retoma_server.embedded.errors import EmbeddedPostgresError

_HOST = "127.0.0.1"
_NAME = "retoma"
_PATIENCE_SECONDS = 120
_POLL_SECONDS = 0.01
# Below the range given to outgoing connections, which could take the port during a restart.
_AUTOMATIC_PORTS = range(20000, 32000)
_SETTINGS = {
    "listen_addresses": _HOST,
    "unix_socket_directories": "",
    "fsync": "on",
    "synchronous_commit": "on",
    "timezone": "UTC",
}


class EmbeddedPostgres:
    """Runs a real Postgres on loopback that keeps its data in `data_dir`.

    `settings` are Postgres parameters. Without `port`, a free one is chosen at the first start
    and kept for later ones. Postgres ends when this process does, however that ends.
    """

    def __init__(
        self,
        data_dir: str | os.PathLike[str],
        *,
        port: int | None = None,
        settings: Mapping[str, object] | None = None,
    ) -> None:
        if port is not None and not 0 < port < 65536:
            raise EmbeddedPostgresError(f"Postgres's port must be from 1 to 65535, not {port}.")
        self.data_dir = Path(data_dir).expanduser().resolve()
        self.log_path = self.data_dir / "postgres.log"
        self.port = port
        self._settings = {**_SETTINGS, **(settings or {})}
        self._cluster = self.data_dir / "cluster"
        self._password: str | None = None
        self._owner_lock: int | None = None
        self._supervisor: subprocess.Popen[bytes] | None = None
        self._pid: int | None = None

    @property
    def url(self) -> str:
        """Return the DSN of the database `retoma`, as a superuser."""
        return self.url_for(_NAME)

    def url_for(self, database: str) -> str:
        if self._password is None or self.port is None:
            raise EmbeddedPostgresError("Postgres has no address yet: call start() first.")
        return f"postgresql://{_NAME}:{self._password}@{_HOST}:{self.port}/{database}"

    @property
    def pid(self) -> int:
        """Return the postmaster's process id."""
        if self._pid is None:
            raise EmbeddedPostgresError("Postgres is not running: call start() first.")
        return self._pid

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> Self:
        """Return once Postgres accepts connections, creating the cluster on first use."""
        if self._supervisor is not None and self._supervisor.poll() is not None:
            self.stop()
        if self._supervisor is not None:
            raise EmbeddedPostgresError(f"Postgres is already running in {self.data_dir}.")
        try:
            self._claim_directory()
            with self._cluster_lock() as lock:
                self._start(lock)
        except BaseException as error:
            self._end(b"crash")
            if isinstance(error, OSError):
                raise EmbeddedPostgresError(
                    f"Cannot run Postgres in {self.data_dir}: {error}. The data directory must "
                    "be a folder that you can write to."
                ) from error
            raise
        return self

    def stop(self) -> None:
        """Shut down cleanly, and return once every process has gone. Does nothing if stopped."""
        self._end(b"stop")

    def crash(self) -> None:
        """End every process at once, with no checkpoint. `start()` recovers at the same URL."""
        self._end(b"crash")

    def _end(self, order: bytes) -> None:
        try:
            if self._supervisor is not None:
                self._supervisor.communicate(order)
                self._supervisor = self._pid = None
                with suppress(FileNotFoundError), self._cluster_lock():
                    pass
        finally:
            if self._owner_lock is not None:
                os.close(self._owner_lock)
                self._owner_lock = None

    def _claim_directory(self) -> None:
        self.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = os.open(self.data_dir / "owner.lock", os.O_RDWR | os.O_CREAT, 0o600)
        if not _try_lock(lock):
            owner = os.read(lock, 32).decode(errors="replace") or "unknown"
            os.close(lock)
            raise EmbeddedPostgresError(
                f"{self.data_dir} is in use by process {owner}. Stop that process, or choose "
                "another data directory."
            )
        self._owner_lock = lock
        os.ftruncate(lock, 0)
        os.write(lock, str(os.getpid()).encode())

    @contextmanager
    def _cluster_lock(self) -> Iterator[int]:
        """Wait out the processes of an earlier start, which may still be shutting down."""
        lock = os.open(self.data_dir / "cluster.lock", os.O_RDONLY | os.O_CREAT, 0o600)
        try:
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while not _try_lock(lock):
                if time.monotonic() > deadline:
                    raise EmbeddedPostgresError(
                        f"Postgres processes in {self.data_dir} have not ended after "
                        f"{_PATIENCE_SECONDS} s. See {self.log_path}, and end them."
                    )
                time.sleep(_POLL_SECONDS)
            yield lock
        finally:
            os.close(lock)

    def _start(self, lock: int) -> None:
        if self.port is not None and not _is_free(self.port):
            raise EmbeddedPostgresError(
                f"Port {self.port} on {_HOST} is taken or not allowed. Choose another for Postgres."
            )
        account = Account.for_cluster(self._cluster)
        binaries = find_binaries(account, self._major_version())
        if not self._cluster.exists():
            self._create(binaries, account, lock)
        account.give(self._cluster)
        self._cluster.chmod(
            0o700
        )  # copies and volume mounts often widen it, which Postgres refuses
        try:
            self._password = (self.data_dir / "password").read_text().strip()
        except FileNotFoundError:
            raise EmbeddedPostgresError(
                f"{self.data_dir / 'password'} is missing. Restore it, or start afresh in another "
                "data directory."
            ) from None
        port = self.port or _free_port()
        self._launch(binaries, account, lock, port)
        self.port = port

    def _major_version(self) -> int | None:
        if not self._cluster.exists():
            return None
        try:
            return int((self._cluster / "PG_VERSION").read_text())
        except (FileNotFoundError, ValueError):
            raise EmbeddedPostgresError(
                f"{self._cluster} is not a Postgres cluster: it has no valid PG_VERSION. Move it "
                "away, or choose another data directory."
            ) from None

    def _create(self, binaries: Path, account: Account, lock: int) -> None:
        staging = self.data_dir / "cluster.incomplete"
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(mode=0o700)
        password = secrets.token_urlsafe(24)
        for folder in (staging, self.data_dir):
            with open(folder / "password", "w", opener=_open_privately) as file:
                file.write(password)
                file.flush()
                os.fsync(file.fileno())
        account.give(staging)
        with account.reach(staging) as (path, descriptors):
            data = ["-D", f"{path}/cluster"]
            initdb = [f"{binaries}/initdb", *data, "-U", _NAME, f"--pwfile={path}/password"]
            initdb += ["--auth=scram-sha-256", "--encoding=UTF8", "--locale=C"]
            single = [f"{binaries}/postgres", "--single", *data, "-c", "exit_on_error=on"]
            for command, sql in ((initdb, ""), ([*single, "postgres"], f"CREATE DATABASE {_NAME}")):
                result = account.run(command, stdin=sql, pass_fds=[lock, *descriptors])
                if result.returncode != 0:
                    raise EmbeddedPostgresError(
                        f"Cannot create a Postgres cluster in {self.data_dir}:\n"
                        + _last_lines(result.stdout)
                    )
        (staging / "cluster").rename(self._cluster)
        shutil.rmtree(staging)

    def _launch(self, binaries: Path, account: Account, lock: int, port: int) -> None:
        with suppress(FileNotFoundError):
            self.log_path.replace(f"{self.log_path}.old")
        with (
            account.reach(self._cluster) as (path, descriptors),
            open(self.log_path, "ab", opener=_open_privately) as log,
        ):
            command = [f"{binaries}/postgres", "-D", path, "-p", str(port)]
            for name, value in self._settings.items():
                command += ["-c", f"{name}={value}"]
            inherited = [lock, *descriptors]
            plan = {"command": command, "pass_fds": inherited, "owner": os.getpid()}
            plan |= {"uid": account.uid, "gid": account.gid}
            script = Path(__file__).with_name("supervisor.py")
            # In a session of its own, Ctrl-C reaches the owner first, which may have work to save.
            self._supervisor = supervisor = subprocess.Popen(
                [sys.executable, "-I", "-S", script, json.dumps(plan)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd="/",
                env=postgres_environment(),
                pass_fds=inherited,
                start_new_session=True,
            )
        assert supervisor.stdout is not None
        self._pid = int(supervisor.stdout.readline() or 0)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not self._is_ready():
            if supervisor.poll() is not None or time.monotonic() > deadline:
                raise EmbeddedPostgresError(
                    f"Postgres did not start. {self.log_path} ends:\n"
                    + _last_lines(self.log_path.read_text(errors="replace"))
                )
            time.sleep(_POLL_SECONDS)

    def _is_ready(self) -> bool:
        # The postmaster keeps its pid on the first line of this file and its state on the eighth.
        try:
            lines = (self._cluster / "postmaster.pid").read_bytes().splitlines()
        except FileNotFoundError:
            return False
        return len(lines) >= 8 and int(lines[0]) == self._pid and lines[7].strip() == b"ready"


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((_HOST, port))
        except OSError:
            return False
    return True


def _free_port() -> int:
    for _ in range(100):
        if _is_free(port := secrets.choice(_AUTOMATIC_PORTS)):
            return port
    raise EmbeddedPostgresError(f"Found no free port on {_HOST} for Postgres. Name one.")


def _last_lines(text: str) -> str:
    return "\n".join(text.strip().splitlines()[-8:])
