"""What the deaths of workers do to the work that they held."""

from retoma.v1 import history_pb2 as history
from retoma.v1.history_pb2 import Failure, RetryPolicy
from retoma_server.core.blocking import Unblock
from retoma_server.core.leases import TakeBack
from retoma_server.core.run import TURN
from retoma_server.core.suspects import Death
from tests.unit.core.rig import Rig, activity


def die(rig, step, *, held, recent=None):
    death = Death(at=rig.now, held=held, recent=held if recent is None else recent, code="old")
    return rig.apply(TakeBack("w", step, death=death))


def started(attempts):
    rig = Rig()
    rig.turn(activity(1, retry=RetryPolicy(attempts=attempts)))
    return rig


def test_each_death_after_the_first_narrows_the_group_and_costs_no_attempt():
    rig, groups = started(attempts=2), []
    for held in (301, 301, 90, 19, 5, 2):
        assert die(rig, 1, held=held) is None
        groups.append(rig.run.items[1].suspicion.group)
    assert groups == [0, 76, 19, 5, 2, 1]
    assert [task.alone for task in rig.tasks] == [False] * 6 + [True]

    rig.finish(rig.tasks[-1], failure=Failure(type="Flaky"))
    assert not rig.inbox and not rig.tasks[-1].suspect
    rig.finish(rig.tasks[-1], failure=Failure(type="Flaky"))
    assert rig.inbox[0].failure.type == "Flaky"


def test_a_step_that_dies_alone_pays_for_every_death():
    rig = started(attempts=3)
    assert [bool(die(rig, 1, held=1)) for _ in range(3)] == [False, False, True]
    assert "activity pay kills the workers" in rig.inbox[0].failure.message


def test_one_death_beside_older_work_is_no_proof_and_nor_are_several_beside_new_work():
    rig = started(attempts=2)
    assert [bool(die(rig, 1, held=2, recent=1)) for _ in range(4)] == [False, False, False, True]
    rig = started(attempts=2)
    assert [bool(die(rig, 1, held=2)) for _ in range(12)] == [False] * 11 + [True]


def test_a_turn_that_kills_is_offered_again_only_to_other_code_or_after_a_long_pause():
    rig = Rig()
    assert [bool(die(rig, TURN, held=1)) for _ in range(3)] == [False, False, True]
    assert rig.run.state.status == history.STATUS_BLOCKED
    rig.apply(Unblock("old"))
    rig.at(59).tick()
    assert not rig.run.items[TURN].worker
    rig.at(60).tick()
    assert rig.mail[-1].alone and die(rig, TURN, held=1)
    rig.at(290).tick()
    assert not rig.run.items[TURN].worker

    rig.apply(Unblock("new"))
    assert rig.turn()
    assert rig.run.state.status == history.STATUS_RUNNING
    assert not rig.run.state.HasField("suspicion")


def test_work_that_was_given_to_a_worker_after_its_death_is_not_the_cause():
    rig = started(attempts=2)
    assert [die(rig, 1, held=1) for _ in range(2)] == [None, None]
    assert rig.tasks[-1].alone

    death = Death(at=rig.now - 1, held=1, recent=1, code="old")
    assert rig.apply(TakeBack("w", 1, death=death)) is None
    assert not rig.inbox and len(rig.tasks) == 4
    assert die(rig, 1, held=1)
