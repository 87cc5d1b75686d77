from retoma.v1.history_pb2 import STATUS_CANCELLED, STATUS_RUNNING
from retoma_server.core.attachments import Attach, Detach
from retoma_server.core.leases import TakeBack
from tests.unit.core.rig import Rig

CALLER, ONLOOKER = -20, -21


def lost_with_its_server():
    rig = Rig()
    rig.run.state.abandon_after = 0
    rig.apply(Attach(CALLER, "first", 1, ""))
    rig.apply(TakeBack("first", CALLER))
    return rig


def test_an_onlooker_who_leaves_does_not_end_the_time_that_a_lost_caller_has_to_return():
    rig = lost_with_its_server()
    rig.apply(Attach(ONLOOKER, "second", 2, ""))
    rig.apply(Detach(ONLOOKER, 2))
    rig.at(29).tick()
    assert rig.run.state.status == STATUS_RUNNING
    rig.at(30).tick()
    assert rig.run.state.status == STATUS_CANCELLED


def test_a_lost_caller_who_returns_and_hangs_up_cancels_at_once():
    rig = lost_with_its_server()
    rig.apply(Attach(CALLER, "second", 2, ""))
    rig.apply(Detach(CALLER, 2))
    assert rig.run.state.status == STATUS_CANCELLED


def test_a_try_that_arrives_late_does_not_displace_the_caller_who_has_tried_again():
    rig = lost_with_its_server()
    rig.apply(Attach(CALLER, "second", 2, "", retries=1))
    rig.apply(Attach(CALLER, "first", 1, "", retries=0))
    rig.apply(Detach(CALLER, 1))
    rig.at(3600).tick()
    assert rig.run.state.status == STATUS_RUNNING
    rig.apply(Detach(CALLER, 2))
    assert rig.run.state.status == STATUS_CANCELLED
