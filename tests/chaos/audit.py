"""Comparing what runs returned with what the ledger saw."""

from collections import defaultdict
from itertools import pairwise

from tests.chaos.app import NOTES, TIMER, Done, way_of
from tests.chaos.ledger import Entry

PROMISES = (
    "lost",
    "stuck",
    "recorded activity repeated",
    "not one payment per key",
    "timer early",
    "signal lost, doubled or out of order",
)
LOST, STUCK, REPEATED, PAYMENT, EARLY, SIGNALS = PROMISES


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
