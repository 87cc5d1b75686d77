"""Runs Postgres for as long as the owning process lives, even if that one is killed outright.

A script, with only the standard library. It is given a JSON plan, prints the postmaster's pid,
and stops Postgres when its input ends. Input of `crash` stops it without a checkpoint.
"""

import ctypes
import json
import os
import select
import signal
import subprocess
import sys

_PR_SET_PDEATHSIG = 1
_SHUTDOWN_SECONDS = 20


def _die_with_supervisor() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGQUIT))


def main() -> None:
    plan = json.loads(sys.argv[1])
    postgres = subprocess.Popen(
        plan["command"],
        stdin=subprocess.DEVNULL,
        stdout=sys.stderr,
        pass_fds=plan["pass_fds"],
        user=plan["uid"],
        group=plan["gid"],
        extra_groups=None if plan["uid"] is None else [],
        preexec_fn=_die_with_supervisor,
    )
    order = b""
    try:
        print(postgres.pid, flush=True)
        # A fork of the owner can hold the pipe open, so the parent is watched as well.
        while postgres.poll() is None and os.getppid() == plan["owner"]:
            if select.select([sys.stdin], [], [], 0.2)[0]:
                order = os.read(sys.stdin.fileno(), 16)
                break
    finally:
        postgres.send_signal(signal.SIGQUIT if order == b"crash" else signal.SIGINT)
        for harder in (signal.SIGQUIT, signal.SIGKILL):
            try:
                postgres.wait(_SHUTDOWN_SECONDS)
            except subprocess.TimeoutExpired:
                postgres.send_signal(harder)
        postgres.wait()


if __name__ == "__main__":
    main()
