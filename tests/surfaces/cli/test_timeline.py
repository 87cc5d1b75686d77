"""Folding histories that are hard to stage with a real run."""

from retoma.v1 import history_pb2 as history
from retoma.v1.history_pb2 import Event, Failure, Options, Payload, Record
from retoma_server.views.timeline import Timeline


def record(at, *events):
    return Record(at=at, events=events)


def test_a_cancel_ends_steps_but_not_a_shielded_payment_or_a_detached_child():
    timeline = Timeline()
    timeline.add(
        [
            record(
                1,
                Event(kind=history.KIND_ACTIVITY, step=1, name="pay"),
                Event(kind=history.KIND_ACTIVITY, step=2, name="think"),
                Event(kind=history.KIND_CHILD, step=3, options=Options(detached=True)),
                Event(kind=history.KIND_HOOK, step=4, options=Options(token="t")),
            ),
            record(2, Event(kind=history.KIND_RESULT, step=4)),
            record(3, Event(kind=history.KIND_STOPPING, failure=Failure(actor="ops"))),
        ]
    )
    paid = Event(kind=history.KIND_RESULT, step=1, at=4, payload=Payload(json="1"))
    assert timeline.add([record(5, paid)]) == [timeline.rows[0]]
    assert [(row.title, row.state, row.ended) for row in timeline.rows] == [
        ("activity pay", "completed", 4),
        ("activity think", "cancelled", 3),
        ("child", "detached", 3),
        ("hook t", "expired", 2),
        ("stopping", "", 3),
    ]
    assert timeline.rows[-1].actor == "ops"


def test_step_numbers_begin_again_after_continue_as_new():
    timer = Event(kind=history.KIND_TIMER, step=1, seconds=60)
    created, fired = Event(kind=history.KIND_CREATED), Event(kind=history.KIND_TIMER_FIRED, step=1)
    rows = Timeline([record(1, created, timer), record(2, created, timer), record(62, fired)]).rows
    assert [(row.title, row.state) for row in rows if row.step] == [
        ("timer 1m", "cancelled"),
        ("timer 1m", "fired"),
    ]
