import pytest

from tests.chaos import audit
from tests.chaos.app import Done
from tests.chaos.fleet import FAULTS
from tests.chaos.ledger import Entry
from tests.chaos.trial import trial


@pytest.mark.timeout(240)
async def test_the_promises_hold_through_every_fault(tmp_path):
    report = await trial(tmp_path, seed=1, runs=200, rounds=1, lease=1.5)
    assert report.broken == []
    assert (report.completed, report.payments) == (200, 200)
    assert set(report.faults) == set(FAULTS)


RESERVE = Entry(1.0, 0, "reserve", 2, "key-r", 1, "r")
PAY = Entry(2.0, 0, "pay", 2, "key-p", 1, "p")


@pytest.mark.parametrize(
    ("entries", "notes", "broken"),
    [
        ([RESERVE, PAY], [], []),
        ([RESERVE, PAY._replace(at=1.9, attempt=1, receipt="x"), PAY], [], []),
        ([PAY], [], [audit.LOST]),
        ([RESERVE, PAY, PAY._replace(at=3.0, attempt=3, receipt="x")], [], [audit.REPEATED]),
        ([RESERVE, PAY, PAY._replace(at=3.0, receipt="x")], [], [audit.REPEATED]),
        ([RESERVE, PAY, RESERVE._replace(at=3.0, attempt=1, receipt="x")], [], [audit.REPEATED]),
        ([RESERVE, PAY._replace(attempt=1, key="other", receipt="x"), PAY], [], [audit.PAYMENT]),
        ([RESERVE, PAY, PAY._replace(order=5)], [], [audit.PAYMENT]),
        ([RESERVE, PAY._replace(at=1.4)], [], [audit.EARLY]),
        ([RESERVE, PAY], [0], [audit.SIGNALS]),
    ],
)
def test_the_audit_sees_each_broken_promise(entries, notes, broken):
    done = Done(stages=[{"reserve": "r"}, {"pay": "p"}], notes=notes)
    assert [promise for promise, _ in audit.audit({0: done}, entries)] == broken
