"""When attempts start, time out and are retried."""

import math

import pytest

from retoma.v1.history_pb2 import KIND_ATTEMPT_FAILED, Failure, Payload, RetryPolicy
from retoma.v1.worker_service_pb2 import Held, Stop
from retoma_server.core import retry
from retoma_server.core.activities import Heartbeat
from retoma_server.core.leases import TakeBack
from retoma_server.core.placement import Redeliver
from tests.unit.core.rig import START, Rig, activity

ERROR = Failure(type="OSError")
ONE = Payload(json="1")


def running(**options):
    rig = Rig()
    rig.turn(activity(1, **options))
    return rig


def test_the_default_policy_makes_five_attempts_under_one_key():
    rig, pauses = running(), []
    while rig.finish(rig.tasks[-1], failure=ERROR) and 1 in rig.run.items:
        due, made = rig.run.items[1].due, len(rig.tasks)
        pauses.append(due - rig.now)
        rig.at(due - START - 0.001).tick()
        assert len(rig.tasks) == made
        rig.at(due - START).tick()
    assert pauses == [1, 2, 4, 8]
    assert [task.attempt for task in rig.tasks] == [1, 2, 3, 4, 5]
    assert len({task.idempotency_key for task in rig.tasks}) == 1
    assert rig.inbox[0].failure == ERROR


@pytest.mark.parametrize(("chance", "pause"), [(0, 60), (0.5, 54), (0.999999, 48)])
def test_jitter_takes_up_to_a_fifth_off(chance, pause):
    assert retry.pause_after(retry.DEFAULT_POLICY, 10, chance) == pytest.approx(pause)


def test_attempt_100_000_waits_for_the_cap():
    assert retry.pause_after(retry.DEFAULT_POLICY, 100_000, 0) == 60
    assert retry.pause_after(RetryPolicy(backoff=2, max_delay=60), 100_000, 0) == 0


def test_any_policy_from_the_wire_gives_a_pause_that_can_be_stored():
    odd = [0, -1, 1, 1e308, math.inf, -math.inf, math.nan]
    for first in odd:
        for backoff in odd:
            for cap in odd:
                policy = RetryPolicy(first_delay=first, backoff=backoff, max_delay=cap, jitter=True)
                for attempt in (1, 2, 100_000):
                    assert 0 <= retry.pause_after(policy, attempt, 0.5) <= retry.LONGEST_PAUSE


def test_endless_retries_hardly_grow_the_history():
    rig = running(retry=RetryPolicy())
    for _ in range(2000):
        rig.finish(rig.mail[-1], failure=ERROR)
    noted = [event.attempt for event in rig.history if event.kind == KIND_ATTEMPT_FAILED]
    assert noted == [*range(1, 21), 32, 64, 128, 256, 512, 1024]


def test_a_timed_out_attempt_is_stopped_and_its_late_result_refused():
    rig = running(timeout=30, retry=RetryPolicy(attempts=2))
    rig.at(30).tick()
    assert len(rig.tasks) == 1
    rig.at(32).tick()
    first, second = rig.tasks
    assert Stop(run=first.run, step=1, claim=first.claim, force=True) in rig.mail
    assert rig.finish(first, result=ONE) is False
    assert rig.finish(second, result=ONE) is True
    assert rig.finish(second, result=ONE) is False
    assert rig.inbox_kinds == ["RESULT"]


def test_an_outage_does_not_time_out_an_attempt_that_finished_in_it():
    rig = running(timeout=30)
    rig.serving_since = START + 3600
    assert rig.at(3601).finish(rig.tasks[0], result=ONE) is True


@pytest.mark.parametrize("fatal", ["TimeoutError", "OSError", "Exception"])
@pytest.mark.parametrize("silent", [False, True])
def test_a_fatal_timeout_is_fatal_also_when_the_server_finds_it(fatal, silent):
    rig = running(timeout=30, heartbeat_timeout=1, retry=RetryPolicy(attempts=5, fatal=[fatal]))
    if silent:
        rig.apply(Heartbeat(Held(step=1, claim=rig.tasks[0].claim, silent=True)))
    else:
        rig.at(60).tick()
    assert len(rig.tasks) == 1 and rig.inbox[0].failure.type == "TimeoutError"


def test_a_redelivery_is_free_and_a_lost_lease_begins_another_attempt():
    rig = running()
    rig.apply(Redeliver("w", 1))
    assert rig.tasks[0] == rig.tasks[1] and not rig.wrote
    rig.apply(TakeBack("w", 1, graceful=True))
    rig.apply(TakeBack("w", 1))
    assert [task.attempt for task in rig.tasks] == [1, 1, 1, 2]


def test_at_most_once_is_never_started_twice():
    for lose in (
        lambda rig: rig.apply(TakeBack("w", 1)),
        lambda rig: rig.finish(rig.tasks[0], interrupted=True),
    ):
        lose(rig := running(retry=RetryPolicy(attempts=1)))
        assert len(rig.tasks) == 1 and rig.inbox[0].failure.type == "WorkerLost"


def test_a_run_that_reuses_an_id_has_keys_of_its_own():
    first, second = Rig(b"1" * 16), Rig(b"2" * 16)
    for rig in (first, second):
        rig.turn(activity(1))
    assert first.tasks[0].idempotency_key != second.tasks[0].idempotency_key
