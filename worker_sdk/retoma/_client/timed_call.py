"""Carries an `Execute` that has a deadline as a gRPC call of its own, through outages."""

import asyncio
import itertools
from time import monotonic
from typing import Any, cast

from retoma._client.connection import Backoff, Connection
from retoma._shared.calls import GRPC_ROUNDING, OUTCOME_GRACE
from retoma._shared.errors import Unavailable
from retoma.v1.run_service_pb2 import RunOutcome, StartRequest

# How often a run's outcome is asked for after its deadline. Each try goes to the next address.
_LATE_TRIES = 6


async def execute_within(
    connection: Connection, request: StartRequest, budget: float
) -> RunOutcome | None:
    """Execute a run that has `budget` seconds, and wait for its outcome.

    The server alone knows whether the run beat its deadline, so the call outlasts that by
    `OUTCOME_GRACE`. Returns None if no server has said by then, or none can be reached.
    """
    end = monotonic() + budget
    tries, late_tries = itertools.count(), itertools.count(1)

    # Only a try that has failed is repeated. Beside an open one, a second could start the run
    # anew just after it had ended and been deleted.
    async def attempt() -> Any:
        request.retries = next(tries)
        request.deadline = left = max(0.0, end - monotonic()) if request.retries else budget
        # Longer than the wait, or the server would shorten the run's deadline to fit the call.
        timeout = (left + 2 * OUTCOME_GRACE) * GRPC_ROUNDING
        while True:
            try:
                return await connection.apart("Execute", request, timeout)
            except Unavailable:
                if monotonic() < end:
                    raise
                if next(late_tries) >= _LATE_TRIES:
                    return None
            await Backoff().wait()
            request.deadline, request.retries = 0.0, next(tries)

    limit = asyncio.timeout(budget + OUTCOME_GRACE)
    try:
        with connection.hanging_up(request):
            async with limit:
                answer = await connection.repeat(attempt, forever=True, end=end)
    except TimeoutError:
        if not limit.expired():
            raise
        return None
    return cast("RunOutcome | None", answer)
