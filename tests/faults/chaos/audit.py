"""Comparing what runs returned with what the ledger saw."""

from collections import defaultdict
from itertools import pairwise

from tests.faults.chaos.app import NOTES, TIMER, Done, way_of
from tests.faults.chaos.ledger import Entry

UPDATES = "update lost, doubled, out of order or given another's reply"
PROMISES = (
    UPDATES,
    "lost",
    "stuck",
    "recorded activity repeated",
    "not one payment per key",
    "timer early",
    "signal lost, doubled or out of order",
    "message lost to a database timeout",
    "wrong run blamed for a worker's death",
    "repeated answer not given its first reply",
    "past changed by a deploy",
    "event without its effect, or with two",
    "work lost or repeated by a retry",
    "data left by an erasure",
)
LOST, STUCK, REPEATED, PAYMENT, EARLY, SIGNALS, MESSAGE, BLAME, ANSWER, PAST = PROMISES[1:-3]
TRIGGER, RETRY, ERASURE = PROMISES[-3:]


def audit(results: dict[int, Done], entries: list[Entry]) -> list[tuple[str, str]]:
    """The broken promises, each with its evidence."""
    executions = defaultdict(list)
    orders_by_key = defaultdict(set)
    for entry in entries:
        executions[entry.order, entry.step].append(entry)
        if entry.step == "pay":
            orders_by_key[entry.key].add(entry.order)
    broken = [
        (PAYMENT, f"orders {sorted(orders)} share a key")
        for orders in orders_by_key.values()
        if len(orders) > 1
    ]
    for number, done in results.items():
        broken += [
            (promise, f"order {number}: {why}") for promise, why in _check(number, done, executions)
        ]
    return broken


def of_parents(outcomes):
    """Each parent gets its child's result, although its row was locked when the child ended."""
    return [(MESSAGE, f"a parent got {it!r}") for it in outcomes if it != "the child's result"]


def of_deaths(bystanders, culprit, is_logged):
    """Only the run whose activity kills workers fails, and both it and the log name the cause."""
    broken = [(BLAME, f"a bystander got {it!r}") for it in bystanders if it != "done"]
    if not (culprit.startswith("WorkerLost") and "deadly" in culprit):
        broken.append((BLAME, f"the culprit got {culprit!r}"))
    if not is_logged:
        broken.append((BLAME, "no server's log names the culprit"))
    return broken


def of_answers(runs, replies, outcomes):
    """Two runs take a token in turn. The first answer is repeated before and after the second."""
    first, second = runs
    if replies == [first, first, second, first] and outcomes == ["first", "second"]:
        return []
    return [(ANSWER, f"runs {runs} saw {outcomes}, and the replies were {replies}")]


def of_deploy(statuses, outcomes, entries):
    """The changed code blocks each run, and after the rollback each ends as it would have."""
    broken = [(PAST, f"the changed code left a run {it}") for it in statuses if it != "blocked"]
    for number, outcome in outcomes.items():
        steps = {entry.step for entry in entries if entry.order == number}
        if list(outcome[1:]) != [[42]] or steps != {f"books {outcome[0]}", "buyer pays seller"}:
            broken.append((PAST, f"a transfer gave {outcome!r}, and did {sorted(steps)}"))
    return broken


def of_retry(count, outcomes, entries, mended_at):
    """Each sale keeps its approval and its quote, and is charged under the key that it had."""
    broken = [f"a sale gave {it!r}" for it in outcomes if it != ["yes", "quote", "charge"]]
    broken += [f"{it} ran again" for it in entries if it.step == "quote" and it.at > mended_at]
    keys = {entry.key for entry in entries if entry.step == "charge"}
    if not count == len(keys) == len(outcomes):
        broken.append(f"{len(outcomes)} sales had {count} retries and {len(keys)} keys")
    return [(RETRY, why) for why in broken]


def of_erasure(columns):
    return [(ERASURE, f"{column} has the customer's secret") for column in sorted(columns)]


def _check(number, done, executions):
    stages = []
    for receipts in done.stages:
        stages.append([])
        for step, receipt in receipts.items():
            tries = executions[number, step]
            recorded = next((entry for entry in tries if entry.receipt == receipt), None)
            if recorded is None:
                yield LOST, f"no execution of {step} gave its result"
                return
            if any(e.attempt >= recorded.attempt and e is not recorded for e in tries):
                yield REPEATED, f"{step} ran as attempts {[e.attempt for e in tries]}"
            stages[-1] += tries
    # A stage begins only once the one before it is recorded.
    for earlier, later in pairwise(stages):
        if max(entry.at for entry in earlier) > min(entry.at for entry in later):
            yield REPEATED, f"{earlier[0].step} began again after {later[0].step} had begun"
    payments = executions[number, "pay"]
    if len(keys := {entry.key for entry in payments}) != 1:
        yield PAYMENT, f"it was paid under {len(keys)} keys"
    elif way_of(number) == "timer":
        waited = min(entry.at for entry in payments) - min(entry.at for entry in stages[0])
        if waited < TIMER:
            yield EARLY, f"it waited {waited:.3f}s"
    if done.notes != (NOTES if way_of(number) == "signals" else []):
        yield SIGNALS, f"it saw {done.notes}"
