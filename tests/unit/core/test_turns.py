"""The order of a run's inputs, and which turns may commit."""

import math

import pytest

from retoma import LimitExceeded, RunClosed
from retoma.v1 import history_pb2 as history
from retoma.v1.history_pb2 import Event, Payload, Start
from retoma.v1.storage_pb2 import RunState
from retoma_server.core.decide import decide
from retoma_server.core.decision import Decision
from retoma_server.core.leases import TakeBack
from retoma_server.core.placement import ticket_turn
from retoma_server.core.quotas import Limits
from retoma_server.core.retry import LONGEST_PAUSE
from retoma_server.core.run import TURN, Run
from retoma_server.core.starting import Create
from retoma_server.core.updates import SendUpdate
from tests.unit.core.rig import COMPLETE, START, Rig, activity, piggybacked, timer


def test_a_timer_never_fires_early_and_fires_once():
    rig = Rig()
    rig.turn(timer(1, 10))
    rig.at(9.999999).tick()
    assert rig.inbox == [] and not rig.wrote
    rig.at(10).tick()
    rig.at(20).tick()
    assert rig.inbox_kinds == ["TIMER_FIRED"]


@pytest.mark.parametrize(
    ("accepted", "order"), [(9.999, ["SIGNAL", "TIMER_FIRED"]), (10.001, ["TIMER_FIRED", "SIGNAL"])]
)
def test_the_time_of_acceptance_orders_a_signal_and_a_timeout_that_nobody_fired(accepted, order):
    rig = Rig()
    rig.turn(timer(1, 10))
    rig.worker = None
    rig.at(accepted).signal()
    rig.at(1e6).tick()
    assert rig.inbox_kinds == order


def test_overdue_timers_fire_in_the_order_of_their_times():
    rig = Rig()
    rig.turn(timer(1, 30), timer(2, 10), timer(3, 20), timer(4, 10))
    rig.at(100).tick()
    assert [event.step for event in rig.inbox] == [2, 4, 3, 1]


def test_a_withdrawn_timer_is_gone():
    rig = Rig()
    rig.turn(timer(1, 10))
    rig.signal()
    rig.turn(Event(kind=history.KIND_WITHDRAW, step=1))
    rig.at(100).tick()
    assert rig.inbox == [] and rig.run.items == {}


@pytest.mark.parametrize(
    ("seconds", "kept"), [(-1, 0), (math.nan, 0), (math.inf, LONGEST_PAUSE), (1e300, LONGEST_PAUSE)]
)
def test_any_delay_from_the_wire_is_made_safe(seconds, kept):
    rig = Rig()
    rig.turn(timer(1, seconds))
    assert rig.run.items[1].due == START + kept


def test_a_riding_result_overtakes_a_signal():
    rig = Rig()
    rig.turn(activity(1))
    rig.signal()
    assert rig.turn(piggybacked(rig.tasks[0]), activity(2), reads=0) is True
    assert rig.inbox_kinds == ["SIGNAL"] and [task.step for task in rig.tasks] == [1, 2]


def test_a_riding_result_never_overtakes_a_due_timer_and_is_not_lost():
    rig = Rig()
    rig.turn(activity(1), timer(2, 10))
    assert rig.at(11).turn(piggybacked(rig.tasks[0]), activity(3), reads=0) is False
    assert rig.inbox_kinds == ["TIMER_FIRED", "RESULT"] and len(rig.tasks) == 1


def test_a_repeated_report_is_accepted_and_does_nothing():
    rig = Rig()
    report = rig.report_of(activity(1))
    assert rig.apply(report) is rig.apply(report) is True
    assert not rig.wrote and len(rig.tasks) == 1


def test_a_turn_under_a_lost_claim_is_refused():
    rig = Rig()
    stale = rig.report_of(activity(1))
    rig.worker = "another"
    rig.apply(TakeBack("w", TURN))
    assert rig.apply(stale) is False and rig.tasks == []
    assert rig.turn(activity(1)) is True


@pytest.mark.parametrize("numbers", [[2], [1, 1], [1, 2, 3]], ids=["skips", "repeats", "invents"])
def test_a_turn_must_read_the_inbox_in_order(numbers):
    rig = Rig()
    rig.signal()
    rig.signal()
    read = [Event(kind=history.KIND_SIGNAL, number=number) for number in numbers]
    assert rig.turn(*read, reads=0) is False
    assert len(rig.inbox) == 2


def test_nothing_changes_a_run_that_has_ended():
    rig = Rig()
    rig.turn(activity(1), timer(2, 10))
    rig.signal("seen")
    late = rig.report_of(piggybacked(rig.tasks[0]), activity(3))
    rig.turn(COMPLETE)
    for act, answer in [
        (lambda: rig.apply(late), False),
        (lambda: rig.finish(rig.tasks[0], result=Payload(json="1")), False),
        (lambda: rig.signal("seen"), None),
        (lambda: type(rig.signal("new")), RunClosed),
        (lambda: rig.apply(TakeBack("w", 1)), None),
        (lambda: rig.at(1e6).tick(), None),
    ]:
        assert act() is answer and not rig.wrote


def test_a_full_inbox_refuses_a_signal_and_forgets_its_key():
    rig = Rig(limits=Limits(inbox_inputs=1))
    rig.signal()
    assert isinstance(rig.signal("key"), LimitExceeded)
    rig.turn()
    rig.signal("key")
    assert rig.inbox_kinds == ["SIGNAL"]


@pytest.mark.parametrize("has_old_worker", [False, True])
def test_a_first_turn_goes_ahead_of_its_commit_only_with_its_start(has_old_worker):
    rig = Rig()
    rig.has_first_release = lambda _: has_old_worker
    decision = Decision(Run(b"n" * 16, RunState()), rig, rig.now)
    start = Start(id="new", workflow="flow", queue="default", namespace="default")
    decide(decision, Create(start, update=SendUpdate("ask", Payload(json="1"), "key", "", "")))

    assert (ticket_turn(decision, 1) is None) == has_old_worker
