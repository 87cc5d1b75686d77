"""Child processes that log to files and never outlive their `with` block."""

import os
import signal
import socket
import subprocess
import time
import urllib.request
from contextlib import ExitStack, suppress

from tests.support.paths import ROOT

# Every system runs on the settings given here, not on whatever the shell happens to hold.
_FOREIGN_SETTINGS = ("RETOMA_", "RESTATE_", "DBOS_", "TEMPORAL_", "GRANIAN_", "OTEL_")
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class BenchError(Exception):
    """A system could not be installed, started or measured."""


def free_ports(count):
    with ExitStack() as stack:
        listeners = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in listeners]


def http(port, path, json_body=None):
    """Raises `OSError` unless the answer is a success."""
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}")
    if json_body is not None:
        request.data = json_body.encode()
        request.add_header("Content-Type", "application/json")
    _direct.open(request, timeout=5).close()


def connect(port):
    socket.create_connection(("127.0.0.1", port), timeout=5).close()


class Processes:
    def __init__(self, directory):
        self.directory = directory
        self._children = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with ExitStack() as stack:  # Stops them all, last first, even if interrupted meanwhile.
            for child in self._children.values():
                stack.callback(_stop, child)

    @property
    def pids(self):
        return {name: child.pid for name, child in self._children.items()}

    def start(self, name, *command, env=None):
        inherited = {
            key: value
            for key, value in os.environ.items()
            if not key.startswith(_FOREIGN_SETTINGS) and not key.lower().endswith("_proxy")
        }
        with (self.directory / f"{name}.log").open("wb") as log:
            self._children[name] = subprocess.Popen(
                [str(part) for part in command],
                cwd=self.directory,
                env=inherited | {"PYTHONPATH": str(ROOT)} | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def wait_until(self, name, check, seconds=60):
        """Wait until `check()` stops raising `OSError`."""
        deadline = time.monotonic() + seconds
        while True:
            self._require_running(self._children)
            try:
                return check()
            except OSError as error:
                if time.monotonic() > deadline:
                    raise self._failure(name, f"is not ready after {seconds} s: {error}") from None
            time.sleep(0.05)

    def wait_for_exit(self, name, seconds):
        deadline = time.monotonic() + seconds
        while (status := self._children[name].poll()) is None:
            self._require_running(self._children.keys() - {name})
            if time.monotonic() > deadline:
                raise self._failure(name, f"is still running after {seconds} s")
            time.sleep(0.2)
        if status != 0:
            raise self._failure(name, f"exited with status {status}")

    def _require_running(self, names):
        for name in names:
            if (status := self._children[name].poll()) is not None:
                raise self._failure(name, f"exited with status {status}")

    def _failure(self, name, what):
        log = (self.directory / f"{name}.log").read_text(errors="replace")
        return BenchError("\n".join([f"{name} {what}. Its log ends:", *log.splitlines()[-30:]]))


def _stop(child):
    try:
        child.terminate()
        with suppress(subprocess.TimeoutExpired):
            child.wait(1)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)  # The group includes what the child started.
        child.wait()
