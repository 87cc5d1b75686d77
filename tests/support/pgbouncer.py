"""PgBouncer in transaction mode, on loopback."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from urllib.parse import urlsplit

from tests.support.processes import free_port


@contextmanager
def pgbouncer(url, directory, *, sessions=2):
    """Yields the URL of the same database through the pooler, which shares so many sessions."""
    program = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
    assert program, "This test needs PgBouncer: install your system's `pgbouncer` package."
    port, direct = free_port(), urlsplit(url)
    (directory / "pgbouncer.ini").write_text(
        f"[databases]\n* = host=127.0.0.1 port={direct.port} user={direct.username} "
        f"password={direct.password}\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\n"
        "unix_socket_dir =\nauth_type = any\npool_mode = transaction\n"
        f"default_pool_size = {sessions}\n"
    )
    user = ["--user", "nobody"] if os.geteuid() == 0 else []
    with subprocess.Popen([program, *user, directory / "pgbouncer.ini"]) as process:
        try:
            while not _is_listening(port):
                assert process.poll() is None
                time.sleep(0.02)
            yield f"postgresql://retoma@127.0.0.1:{port}{direct.path}"
        finally:
            process.kill()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
