"""What activities really did, in a file that Retoma knows nothing of."""

import json
import os
from pathlib import Path
from secrets import token_hex
from time import monotonic
from typing import NamedTuple

from retoma import activity_info

VARIABLE = "LEDGER"


class Entry(NamedTuple):
    """The beginning of one execution of an activity."""

    # On the monotonic clock, which all processes of a machine share.
    at: float
    order: int
    step: str
    attempt: int
    key: str
    pid: int
    # Unique, and the activity's result, so a run's result tells which execution was recorded.
    receipt: str


def write(order: int, step: str) -> str:
    at, info = monotonic(), activity_info()
    entry = Entry(at, order, step, info.attempt, info.idempotency_key, os.getpid(), token_hex(8))
    # One appending write, so no kill can tear a line and no two processes can mix theirs.
    with open(os.environ[VARIABLE], "ab", buffering=0) as file:
        file.write(json.dumps(entry).encode() + b"\n")
    return entry.receipt


def read(path: Path) -> list[Entry]:
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [Entry(*json.loads(line)) for line in lines]
