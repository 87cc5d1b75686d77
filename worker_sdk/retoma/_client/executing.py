"""Executes a run under a deadline. The server says how it ended, never the caller's clock."""

import asyncio
from math import inf
from secrets import token_hex
from time import monotonic

from retoma._client.connection import Connection
from retoma._client.timed_call import execute_within
from retoma._shared.calls import OUTCOME_GRACE, generated_id, travel_time
from retoma._shared.durations import describe
from retoma._shared.errors import DeadlineExceeded, RunNotFound
from retoma._shared.time_left import time_left
from retoma.v1.history_pb2 import STATUS_TIMED_OUT
from retoma.v1.run_service_pb2 import RunOutcome, RunRequest, StartRequest


async def execute(connection: Connection, request: StartRequest) -> RunOutcome:
    """Start a run and wait for its outcome, within its deadline and the caller's time left."""
    left = time_left()
    if left is None and not request.HasField("deadline"):
        outcome: RunOutcome = await connection.call("Execute", request, forever=True)
        return outcome
    began = monotonic()
    budget = request.deadline if request.HasField("deadline") else inf
    # Whoever set the time left stops the caller when it is over, so the reply must come earlier.
    asked, bounded = budget, False
    if left is not None and left - travel_time(left) < budget:
        asked, budget, bounded = min(budget, left), left - travel_time(left), True
    if not budget and (left == 0 or not await _may_exist(connection, request.id)):
        raise DeadlineExceeded(f"no time was left, so {request.workflow} was not started")
    # Chosen here, so that the error can name the run though the server never answers.
    request.id = request.id or generated_id(request.workflow, token_hex(16))
    answer = await execute_within(connection, request, budget)
    timed_out = answer is None or answer.status == STATUS_TIMED_OUT
    if bounded and timed_out and monotonic() >= began + budget - travel_time(budget):
        # Raised any earlier, the error would be a failure with time still left to retry it.
        await asyncio.sleep(began + asked - monotonic())
    if answer is None:
        raise DeadlineExceeded(
            f"the {describe(asked)} deadline of run {request.id!r} ran out, and no server said "
            "how the run ended: it may have completed, which its `result()` will tell"
        )
    return answer


async def _may_exist(connection: Connection, run_id: str) -> bool:
    """Return whether a call with no time at all may still find the outcome of an earlier one."""
    if not run_id:
        return False
    try:
        async with asyncio.timeout(OUTCOME_GRACE):
            await connection.call("Describe", RunRequest(id=run_id))
    except RunNotFound:
        return False
    except TimeoutError:
        raise DeadlineExceeded(
            f"no time was left, and no server said whether run {run_id!r} exists"
        ) from None
    return True
