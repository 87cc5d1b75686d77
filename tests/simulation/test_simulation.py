"""The simulation finds no fault in Retoma, and finds each one that is put in on purpose."""

import json
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

SEEDS = 200


def simulate(*arguments):
    """In a process of its own, as it needs a fixed hash seed and replaces the clock."""
    command = [sys.executable, "-m", "tests.simulation", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout, done.stderr
    return json.loads(done.stdout), done.stderr


@pytest.mark.timeout(600)
def test_the_promises_hold_and_a_seed_repeats():
    half, counts = SEEDS // 2, Counter()
    with ThreadPoolExecutor() as pool:
        halves = list(pool.map(simulate, (0, half), (half, half)))
    for summary, complaints in halves:
        assert not summary["failed"], f"{complaints}Repeat it: python -m tests.simulation SEED"
        counts.update(summary["counts"])

    # The seeds must keep reaching what they are meant to try.
    endings = ("COMPLETED", "FAILED", "CANCELLED", "TIMED_OUT", "TERMINATED")
    events = ("CONTINUE", "CHILD", "HOOK", "BLOCKED", "CLEANUP_CUT", "ATTEMPT_FAILED", "UNREAD")
    faults = ("crash server", "crash worker", "commit whose answer is lost", "stale message")
    expected = [*(f"STATUS_{it}" for it in endings), *(f"KIND_{it}" for it in events), *faults]
    assert [name for name in expected if counts[name] < 10] == []

    again, _ = simulate(half - 3, 6)
    digests = halves[0][0]["digests"] | halves[1][0]["digests"]
    assert again["digests"].items() <= digests.items()
    assert len(set(digests.values())) == SEEDS


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("mutant", "complaint"),
    [
        ("no_fencing", "promise 2"),
        ("signals_before_timers", "promise 4"),
        ("no_version_check", "promise"),
        ("no_receipts", "promise 1"),
        ("early_timers", "promise 3"),
        ("orphaned_children", "promise 5"),
    ],
)
def test_a_bug_put_in_on_purpose_is_found(mutant, complaint):
    summary, complaints = simulate(0, 2 * SEEDS, "--mutant", mutant)
    assert summary["failed"]
    assert complaints.startswith(f"seed {summary['failed'][0]}: ")
    assert complaint in complaints
