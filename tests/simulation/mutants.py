"""Bugs put in on purpose. A simulation that misses one of them proves little."""

from unittest.mock import patch

from retoma.v1.storage_pb2 import ITEM_KIND_CHILD
from retoma_server.core import activities, decide, signals, steps
from retoma_server.core.run import Run
from retoma_server.engine import committer
from retoma_server.store.memory.tables import Tables


def no_fencing():
    """A result counts whichever attempt it comes from."""

    def running(decision, step, claim):
        item = decision.run.item(step)
        return item if item is not None and item.worker and item.kind in steps.ATTEMPTED else None

    return patch.object(activities, "running", running)


def signals_before_timers():
    """A signal enters the inbox ahead of timers that are overdue."""

    def mutant(decision, command):
        if isinstance(command, signals.Send) and not decision.run.closed:
            command.apply(decision)
        return decide.decide(decision, command)

    return patch.object(committer, "decide", mutant)


def no_version_check():
    """A server with a stale cache writes over what another has committed."""
    check = Tables._check

    def mutant(tables, rows, committed):
        check(tables, rows._replace(old=[]), committed)

    return patch.object(Tables, "_check", mutant)


def no_receipts():
    """A repeated request counts twice."""
    return patch.object(Run, "remember", lambda run, key: None)


def early_timers():
    pop_due = Run.pop_due

    def mutant(run, now):
        timers_only = all(item.seconds or not item.due for item in run.items.values())
        return pop_due(run, now + 0.05 * timers_only)

    return patch.object(Run, "pop_due", mutant)


def orphaned_children():
    """A cancel stops at the parent."""
    withdraw = steps.withdraw

    def mutant(decision, item, why, **options):
        if item.kind == ITEM_KIND_CHILD:
            decision.run.drop(item.step)
        else:
            withdraw(decision, item, why, **options)

    return patch.object(steps, "withdraw", mutant)


MUTANTS = {
    mutant.__name__: mutant
    for mutant in (
        no_fencing,
        signals_before_timers,
        no_version_check,
        no_receipts,
        early_timers,
        orphaned_children,
    )
}
