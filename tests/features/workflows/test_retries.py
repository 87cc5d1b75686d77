"""Failed attempts: when they are retried, and what the workflow is told."""

import asyncio
import threading
import time

import pytest

import retoma
from retoma import (
    ActivityError,
    FatalError,
    Retry,
    RetryableError,
    activity,
    activity_info,
    heartbeat,
    workflow,
)
from tests.features.workflows.histories import events, until_pending
from tests.support.waiting import until_described

AT_ONCE = Retry(attempts=3, first_delay=0)


async def start_calling(app, called):
    """A run that returns the activity's result, or what it caught."""

    @workflow
    async def caller():
        try:
            return await called()
        except ActivityError as error:
            return {
                "type": error.type,
                "message": error.message,
                "details": error.details,
                "cause": error.cause and error.cause.type,
                "traceback": error.traceback,
            }

    await app.worker(caller, called)
    return await app.client.start(caller)


async def test_pauses_grow_to_their_cap_and_are_kept(app):
    began = []

    @activity(retry=Retry(attempts=4, first_delay=0.02, backoff=3, max_delay=0.1, jitter=False))
    async def flaky() -> int:
        began.append(time.time())
        if activity_info().attempt < 4:
            raise ConnectionError("reset")
        return activity_info().attempt

    run = await start_calling(app, flaky)
    assert await run.result() == 4
    assert [event.attempt for event in await events(run, "attempt_failed")] == [1, 2, 3]
    for earlier, later, pause in zip(began, began[1:], (0.02, 0.06, 0.1), strict=False):
        assert later - earlier >= pause


async def test_the_last_error_arrives_with_its_cause_and_traceback(app):
    @activity(retry=AT_ONCE)
    def look_up() -> None:
        try:
            {}["order"]
        except KeyError as error:
            raise LookupError(f"attempt {activity_info().attempt}") from error

    caught = await (await start_calling(app, look_up)).result()
    assert (caught["type"], caught["message"]) == ("LookupError", "attempt 3")
    assert caught["cause"] == "KeyError" and "in look_up" in caught["traceback"]


@pytest.mark.parametrize(
    ("error", "retry"),
    [
        (FatalError("no", details={"code": 402}), AT_ONCE),
        (KeyError("no"), Retry(first_delay=0, fatal=[LookupError])),
        (KeyError("no"), Retry(attempts=1)),
    ],
)
async def test_what_is_not_retried(served, error, retry):
    attempts = []

    @activity(retry=retry)
    async def refuse() -> None:
        attempts.append(activity_info().attempt)
        raise error

    caught = await (await start_calling(served, refuse)).result()
    assert attempts == [1] and caught["type"] == type(error).__name__
    assert caught["details"] == getattr(error, "details", None)


async def test_retry_after_replaces_the_policys_pause_both_ways(app):
    @activity(retry=Retry(first_delay="1 hour"))
    async def limited() -> None:
        raise RetryableError("429", retry_after=0.01 if activity_info().attempt == 1 else "2 days")

    run = await start_calling(app, limited)
    described = await until_described(
        run, lambda it: [(step.state, step.attempt) for step in it.pending] == [("retrying", 2)]
    )
    step = described.pending[0]
    assert (step.due - described.created_at).days == 2 and step.last_error.message == "429"
    assert "attempt 3 of limited after RetryableError" in described.explanation


class NeedsKeywords(Exception):
    def __init__(self, *, status, lock):
        super().__init__(f"status {status}")
        self.lock = lock


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


class Throttled(RetryableError):
    def __init__(self, *, status):
        self.args = (f"status {status}",)


def circular():
    error = ValueError("its own cause")
    error.__cause__ = error
    return error


AWKWARD = [
    (lambda: NeedsKeywords(status=502, lock=threading.Lock()), "NeedsKeywords", "status 502"),
    (lambda: Throttled(status=429), "Throttled", "status 429"),
    (Unprintable, "Unprintable", "__str__ failed"),
    (lambda: ValueError("\ud800\0" + "x" * 20_000_000), "ValueError", "characters cut"),
    (lambda: FatalError("no", details=threading.Lock()), "FatalError", "details were dropped"),
    (circular, "ValueError", "its own cause"),
    (lambda: ExceptionGroup("both", [KeyError(), OSError()]), "ExceptionGroup", "both"),
    (lambda: SystemExit(3), "SystemExit", "3"),
    (lambda: asyncio.CancelledError("by itself"), "CancelledError", "by itself"),
]


async def test_any_exception_is_a_bounded_failure_with_its_type_and_message(app):
    @activity(retry=Retry(attempts=1))
    async def throw(index: int) -> None:
        raise AWKWARD[index][0]()

    @workflow
    async def catches(index: int) -> None:
        await throw(index)

    await app.worker(catches, throw)
    for index, (_, kind, text) in enumerate(AWKWARD):
        with pytest.raises(retoma.RunFailed) as caught:
            await asyncio.wait_for(app.client.execute(catches, index), 20)
        assert caught.value.type == kind and text in caught.value.message
        assert len(caught.value.message) < 10_000


async def test_a_result_that_misfits_its_type_fails_without_a_second_attempt(app):
    attempts = []

    @activity(retry=AT_ONCE)
    async def count() -> int:
        attempts.append(1)
        return "three"

    caught = await (await start_calling(app, count)).result()
    assert caught["type"] == "InvalidPayload" and "the result of count" in caught["message"]
    assert attempts == [1]


async def test_each_attempt_is_interrupted_at_its_timeout(app):
    interrupted = []

    @activity(timeout=0.05, retry=AT_ONCE)
    async def hang() -> None:
        try:
            await asyncio.Event().wait()
        finally:
            interrupted.append((activity_info().attempt, activity_info().cancelled))

    caught = await (await start_calling(app, hang)).result()
    assert caught["type"] == "TimeoutError" and "within its timeout of 50" in caught["message"]
    assert interrupted == [(1, True), (2, True), (3, True)]


async def test_a_thread_that_returns_after_its_timeout_is_not_heard(served):
    second_began, first_returned = threading.Event(), threading.Event()

    @activity(timeout=0.3, retry=Retry(attempts=None, first_delay=0))
    def slow() -> int:
        if (attempt := activity_info().attempt) == 1:
            second_began.wait(30)
            first_returned.set()
        else:
            second_began.set()
            first_returned.wait(30)
        return attempt

    assert await (await start_calling(served, slow)).result() >= 2


async def test_a_silent_attempt_times_out_and_the_next_resumes_from_its_progress(app):
    @activity(heartbeat_timeout=0.05, retry=AT_ONCE)
    async def copy() -> dict:
        if activity_info().progress is None:
            heartbeat({"rows": 700})
            await asyncio.Event().wait()
        return activity_info().progress

    run = await start_calling(app, copy)
    assert await run.result() == {"rows": 700}
    assert "sent no heartbeat" in (await events(run, "attempt_failed"))[0].error.message


async def test_heartbeats_keep_an_attempt_alive_and_show_its_progress(served):
    finish = threading.Event()

    @activity(heartbeat_timeout=1, retry=Retry(attempts=1))
    def steady() -> str:
        began = time.monotonic()
        while not finish.wait(0.02):
            heartbeat(time.monotonic() - began)
        return "alive"

    run = await start_calling(served, steady)
    await until_pending(run, "running")
    await until_described(run, lambda it: (it.pending[0].progress or 0) > 1.2, pause=0.1)
    finish.set()
    assert await run.result() == "alive"


@pytest.mark.parametrize(
    "make",
    [
        lambda: Retry(attempts=0),
        lambda: Retry(first_delay=-1),
        lambda: Retry(first_delay=float("nan")),
        lambda: Retry(max_delay=float("inf")),
        lambda: Retry(backoff=0.5),
        lambda: Retry(backoff=float("nan")),
        lambda: RetryableError("later", retry_after=-1),
        lambda: RetryableError("later", retry_after=1e300),
        lambda: activity(timeout=0),
        lambda: activity(retry=3),
    ],
)
def test_senseless_settings_are_refused(make):
    with pytest.raises(retoma.InvalidArgument):
        make()
