"""What a recording holds, and what its runs must come to. Add entries, and change none."""

from pathlib import Path

HERE = Path(__file__).parent
DUMP = "database.sql.gz"
HISTORIES = "histories"
# Each run's status when the dump was taken.
STATUSES = "statuses.json"

BUILD = "recorded"
TOKEN = "public-token-of-the-recordings"

_PATTERNS = [
    ["a", "b", "c"],
    ["ActivityError", "str"],
    ["e"],
    "g",
    ["h", "i"],
    "group failed",
    ["j", "k", "l"],
    ["m", "n", "o", "p"],
]

RESULTS = {
    "activities": [
        42,
        [255, 0],
        3,
        "déjà vu 🙂",
        42,
        ["a", "b"],
        ["FatalError", {"code": 7}, "KeyError"],
    ],
    "chance": "same",
    "patterns": _PATTERNS,
    "listening": [None, False, ["one", "two"], "on"],
    "asking": "yes",
    "expecting": 5,
    "family": ["by handle", "by id", "FatalError"],
    "family-first": "by handle",
    "family-second": "by id",
    "scopes": "out of time",
    "patching": ["new", True],
    "generations": ["one", "two"],
    "original": "hello!",
    "fork": "hello!",
    "streaming": "on",
    "open-chance": "on",
    "open-patterns": _PATTERNS,
    "open-listening": [None, False, ["one", "two"], "on"],
    "open-asking": "yes",
    "open-expecting": 9,
    "open-parent": "child said on",
    "open-child": "on",
    "open-unpatched": ["old", True],
    "open-generations": ["one", "two", "three"],
    "open-fork": "on",
    "open-streaming": "on",
    "open-pinned": "on",
    "open-queued": "QUEUED",
    "open-large": [3000, 3006],
    "open-unclaimed": "unclaimed!",
    "open-in-flight": 2,
    "open-scopes": "out of time",
    "open-napping": "awake",
    "open-retrying": 2,
    "open-at-a-limit": "onetwo",
    "open-delayed": "delayed!",
    "open-chatting": ["first", "wait", "last"],
    "open-spending": "0.80",
    "told": "told once",
    "open-retried": "on",
}

# The runs that end without a result.
ENDINGS = {
    "failing": "failed",
    "family-failing": "failed",
    "family-cancelled": "cancelled",
    "cancelled": "cancelled",
    "terminated": "terminated",
    "timed-out": "timed_out",
    "open-tidy": "cancelled",
    "open-deadline": "timed_out",
}


def recordings() -> list[Path]:
    return sorted(path for path in HERE.iterdir() if path.is_dir() and path.name[0] not in "._")
