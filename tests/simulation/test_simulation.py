"""The simulation finds no fault in Retoma, and finds each one that is put in on purpose."""

import json
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.simulation.mutants import MUTANTS

pytestmark = pytest.mark.slow

SEEDS = 200
FAULTS = (
    "crash server",
    "crash worker",
    "stale message",
    "aborted statement",
    "rejected statement",
    "statement failed in a spell",
    "write whose answer is lost",
    "write that lands after its failure",
    "repeated request",
    "undisturbed execute",
    "run blocked by a deploy",
    "fork",
    "request for more of a budget",
    "estimate charged",
)
RARE = ("activity that kills", "turn that kills")
WRITES = (
    "runs.commit",
    "runs.delivered",
    "members.join",
    "members.renew",
    "members.leave",
    "members.define",
    "events.add",
    "events.fan_out",
    "reactions.skip",
    "schedules.put",
    "schedules.delete",
    "permits.take_due",
    "permits.put_back",
    "query_relay.post",
    "query_relay.answer",
    "query_relay.forget",
    "retention.delete",
    "bulks.advance",
)
# By bug: the story that meets it soonest, if any, and what the oracle must say.
PLANTED = {
    "no_fencing": (None, "promise 2"),
    "signals_before_timers": (None, "promise 4"),
    "no_version_check": (None, "promise"),
    "no_receipts": (None, "promise 8"),
    "early_timers": (None, "promise 3"),
    "orphaned_children": (None, "promise 5"),
    "swallowed_cancel": (None, "promise 5"),
    "dropped_messages": (None, "progress"),
    "doubtful_commit_refused": ("approvals", "promise 8"),
    "repeated_publish": ("events", "promise 8"),
    "overtaking_events": ("events", "promise 8"),
    "repeated_trigger": ("schedules", "promise 8"),
    "unfenced_schedules": ("schedules", "promise 8"),
    "updates_unguarded": ("chats", "promise 8"),
    "reactions_settled_apart": ("triggers", "promise 8"),
    "reactions_out_of_order": ("triggers", "promise 8"),
    "bystanders_blamed": ("killers", "promise 6"),
    "fork_from_the_top": ("deploys", "progress"),
    "arguments_by_position": ("deploys", "promise 7"),
    "unreadable_signals_dropped": ("deploys", "promise 7"),
    "defaults_made_again": ("deploys", "promise 7"),
    "draws_unchecked": ("deploys", "promise 7"),
    "children_start_afresh": ("retries", "promise 2"),
    "relatives_overlooked": ("erasures", "promise 8"),
    "holds_left_behind": ("budgets", "a hold has leaked"),
    "lost_attempts_free": ("budgets", "budgets"),
    "traits_lost": ("deploys", "values"),
}
# An earlier seed finds these by another of their effects.
FIRST_SEEDS = {"no_fencing": 53, "no_receipts": 1, "dropped_messages": 38, "defaults_made_again": 2}
FIRST_SEEDS["swallowed_cancel"] = 324  # few seeds find it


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
    expected = [*(f"STATUS_{it}" for it in endings), *(f"KIND_{it}" for it in events), *FAULTS]
    assert [name for name in expected if counts[name] < 10] == []
    assert [name for name in RARE if not counts[name]] == []
    assert [name for name in WRITES if not counts[f"lost answer of {name}"]] == []

    again, _ = simulate(half - 3, 6)
    digests = halves[0][0]["digests"] | halves[1][0]["digests"]
    assert again["digests"].items() <= digests.items()
    assert len(set(digests.values())) == SEEDS


@pytest.mark.timeout(600)
@pytest.mark.parametrize("mutant", MUTANTS)
def test_a_bug_put_in_on_purpose_is_found(mutant):
    story, complaint = PLANTED[mutant]
    only = ("--story", story) if story else ()
    summary, complaints = simulate(FIRST_SEEDS.get(mutant, 0), 2 * SEEDS, "--mutant", mutant, *only)
    assert summary["failed"]
    assert complaints.startswith(f"seed {summary['failed'][0]}: ")
    assert complaint in complaints
    assert not summary["fail anyway"]
