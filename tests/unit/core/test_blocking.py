"""Runs that are blocked by a step, a command or a write, while their code is fine."""

from retoma.v1 import history_pb2 as history
from retoma.v1.history_pb2 import Event, Failure, Payload, RetryPolicy
from retoma_server.core import steps
from retoma_server.core.blocking import Stall, Unblock
from retoma_server.core.cancel import Cancel
from retoma_server.core.placement import Claim
from tests.unit.core.rig import Rig, activity, timer

UNREADABLE = Failure(type="Blocked", message="this code cannot read the input")


class Fleet(Rig):
    """Its one worker is avoided where the core asks for that."""

    def place(self, lane, run, step, avoid=(), **_):
        return None if self.worker in avoid else self.worker

    def has_untried(self, lane, unfit):
        return self.worker not in unfit

    @property
    def blocked(self):
        state = self.run.state
        assert (state.status == history.STATUS_BLOCKED) == state.HasField("blocked")
        return state.blocked.message

    @property
    def notes(self):
        return sum(event.kind == history.KIND_BLOCKED for event in self.history)


def blocked_on(count):
    rig = Fleet()
    rig.turn(*[activity(step, retry=RetryPolicy(attempts=1)) for step in range(1, count + 1)])
    for task in rig.tasks:
        rig.finish(task, blocked=UNREADABLE)
    return rig


def test_an_unreadable_step_blocks_its_run_until_other_code_takes_it():
    rig = blocked_on(1)
    rig.signal()
    assert rig.turn() and rig.blocked == UNREADABLE.message
    for second in range(1, 400):
        rig.at(second).tick()
        if rig.apply(Claim(1)):
            assert rig.blocked
            rig.finish(rig.tasks[-1], blocked=UNREADABLE)
    assert rig.blocked and rig.notes == 1 and 2 < len(rig.tasks) < 10

    rig.worker = "mended"
    rig.apply(Unblock(""))
    assert not rig.blocked and rig.tasks[-1].attempt == 1
    assert rig.tasks[-1].idempotency_key == rig.tasks[0].idempotency_key


def test_a_run_is_blocked_until_the_last_such_step_has_gone():
    rig = blocked_on(3)
    assert rig.notes == 1
    for step in (3, 1, 2):
        assert rig.blocked
        rig.signal()
        rig.turn(Event(kind=history.KIND_WITHDRAW, step=step))
    assert not rig.blocked


def test_a_run_that_is_blocked_by_a_step_cleans_up_after_a_cancel():
    rig = blocked_on(1)
    rig.apply(Cancel(steps.cancellation("no longer needed", "run")))
    assert not rig.blocked and rig.inbox_kinds == ["CANCEL"]


def test_an_unknown_command_blocks_its_run_and_none_of_its_turn_happens():
    rig = Fleet()
    assert not rig.turn(activity(1), Event(kind=33, step=2))
    assert "Upgrade the servers" in rig.blocked and not rig.tasks and not rig.run.state.turns


def test_a_write_that_fails_shows_until_one_succeeds():
    rig = Fleet()
    rig.turn(activity(1), timer(2, 5))
    rig.at(10).apply(Stall("It cannot be stored"))
    rig.apply(Stall("It cannot be stored"))
    assert rig.blocked and not rig.wrote and not rig.inbox
    rig.finish(rig.tasks[0], result=Payload(json="1"))
    assert not rig.blocked and rig.notes == 1
