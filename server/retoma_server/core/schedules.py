"""Decides when a schedule fires, and what it starts.

A firing is stored as `pending` before it is carried out, and its run's id follows from its
instant. So whichever servers carry it out, and however often, there is one run.
"""

from datetime import UTC, datetime
from hashlib import blake2b

from retoma._shared.errors import RunExists
from retoma.v1.history_pb2 import Start
from retoma.v1.run_service_pb2 import OVERLAP_REPLACE, OVERLAP_SKIP, ScheduleRequest
from retoma.v1.storage_pb2 import Firing, ScheduleState
from retoma_server.core import cron, repeats, steps
from retoma_server.core.cancel import Cancel
from retoma_server.core.starting import Create

LABEL = "schedule"
# A run's id is at most this much longer than its schedule's.
ID_SUFFIX_BYTES = 32
# A firing that has been pending for this long has been left by its server.
_ABANDONED_AFTER = 2.0
# Missed instants are counted this many at a time, so that a long outage holds nothing else up.
_COUNTED_AT_ONCE = 1000


def due(state: ScheduleState) -> float | None:
    """Return when a server next has something to do."""
    if state.HasField("pending"):
        return state.pending.decided_at + _ABANDONED_AFTER
    return state.described.next_at or None


def define(state: ScheduleState, wanted: ScheduleRequest, now: float) -> None:
    described, was = state.described, state.described.schedule
    retimed = (was.cron, was.timezone) != (wanted.cron, wanted.timezone)
    described.schedule.CopyFrom(wanted)
    described.created_at = described.created_at or now
    # An instant that has come already still fires.
    if retimed and not described.paused and not 0 < described.next_at <= now:
        _plan(state, now)


def pause(state: ScheduleState) -> None:
    state.described.paused, state.described.next_at = True, 0.0


def resume(state: ScheduleState, now: float) -> None:
    if state.described.paused:
        state.described.paused = False
        _plan(state, now)


def come_due(state: ScheduleState, now: float, *, last_is_open: bool) -> None:
    """Fire the latest instant up to `now`, and count the others. It may take several calls."""
    described, schedule = state.described, state.described.schedule
    later = cron.instants(schedule.cron, schedule.timezone, described.next_at)
    for _ in range(_COUNTED_AT_ONCE):
        state.reached, described.next_at = described.next_at, next(later, 0.0)
        if not 0 < described.next_at <= now:
            break
        described.missed += 1
    else:
        return
    if last_is_open and schedule.overlap == OVERLAP_SKIP:
        described.skipped += 1
    else:
        instant = datetime.fromtimestamp(state.reached, UTC)
        _fire(state, f"{schedule.id}-{instant:%Y-%m-%dT%H:%M:%SZ}", "", now, last_is_open)


def triggered_id(schedule_id: str, request: bytes) -> str:
    return f"{schedule_id}-triggered-{blake2b(request, digest_size=8).hexdigest()}"


def trigger(
    state: ScheduleState, run_id: str, actor: str, now: float, *, last_is_open: bool
) -> None:
    described = state.described
    if last_is_open and described.schedule.overlap == OVERLAP_SKIP:
        raise RunExists(
            f"run {described.last_run_id!r} is still open, and schedule "
            f"{described.schedule.id!r} skips overlaps: wait for that run, or cancel it"
        )
    _fire(state, run_id, actor, now, last_is_open)


def cancel_of(state: ScheduleState) -> Cancel:
    firing = state.pending
    message = f"run {firing.replaces!r} was replaced by its schedule with {firing.run_id!r}"
    why = steps.cancellation(message, firing.replaces, firing.actor)
    return Cancel(why, lasting_key=repeats.lasting(f"replaced:{repeats.digest(firing.run_id)}"))


def create_of(state: ScheduleState, namespace: str, usual_queue: str) -> Create:
    schedule = state.described.schedule
    start = Start(
        id=state.pending.run_id,
        workflow=schedule.workflow,
        queue=schedule.queue or usual_queue,
        args=schedule.args,
        origin=schedule.origin,
        labels={**schedule.labels, LABEL: schedule.id},
        actor=state.pending.actor,
        namespace=namespace,
        budget=schedule.budget if schedule.HasField("budget") else None,
    )
    time_limit = schedule.deadline if schedule.HasField("deadline") else None
    return Create(
        start, time_limit=time_limit, priority=schedule.priority, fairness_key=schedule.fairness_key
    )


def _plan(state: ScheduleState, now: float) -> None:
    schedule = state.described.schedule
    later = cron.instants(schedule.cron, schedule.timezone, max(now, state.reached))
    state.described.next_at = next(later, 0.0)


def _fire(state: ScheduleState, run_id: str, actor: str, now: float, last_is_open: bool) -> None:
    described = state.described
    state.pending.CopyFrom(Firing(run_id=run_id, actor=actor, decided_at=now))
    if last_is_open and described.schedule.overlap == OVERLAP_REPLACE:
        state.pending.replaces = described.last_run_id
    described.last_run_id, described.last_run_at = run_id, now
    described.started += 1
