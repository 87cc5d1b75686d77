"""A large payout needs two of three approvers. Each is reminded, then replaced by a deputy.

    retoma dev examples/escalation.py

    retoma start payout '{"id": "P-7", "cents": 900000}' --id P-7
    retoma approvals
    retoma resume payout:P-7:ana '{"approved": true}'
    retoma resume payout:P-7:ben '{"approved": true}'
    retoma show P-7

On a server with authentication, add `"verified": true` to the request. Each question can then be
answered only with the token of the person who was asked.
"""

import asyncio

from pydantic import BaseModel

from retoma import Query, Signal, activity, activity_info, log, workflow

DEPUTIES = {"ana": "dora", "ben": "emil", "chen": "farah"}
NEEDED = 2


class Request(BaseModel):
    id: str
    cents: int
    verified: bool = False


class Vote(BaseModel):
    approved: bool


vote = Signal("vote", Vote)
tally = Query("tally", dict[str, bool])


@activity
async def notify(person: str, text: str, token: str) -> None:
    """This is where you would post to a chat or send an email."""
    log.info(text, to=person, token=token)


@activity
async def transfer(request: Request) -> None:
    log.info("paid", cents=request.cents, key=activity_info().idempotency_key)


async def ask(person: str, request: Request) -> Vote | None:
    """One person has a day to answer, and is reminded after four hours."""
    prompt = f"Pay out {request.cents / 100:.2f} EUR?"
    allow = [person] if request.verified else None
    hook = vote.hook(f"payout:{request.id}:{person}", prompt=prompt, expires="1 day", allow=allow)
    try:
        await notify(person, prompt, hook.token)  # the hook exists before anyone is told
        if (answer := await hook.receive(timeout="4h")) is None:
            await notify(person, f"Reminder: {prompt}", hook.token)
            answer = await hook.receive()
        return answer
    finally:
        hook.close()  # once the others have decided, the question leaves the inbox


async def seat(approver: str, request: Request) -> tuple[str, bool]:
    """Who filled this seat, and how they voted. Silence from both counts as a no."""
    for person in (approver, DEPUTIES[approver]):
        if (answer := await ask(person, request)) is not None:
            return person, answer.approved
    return approver, False


@workflow
async def payout(request: Request) -> str:
    votes: dict[str, bool] = {}
    tally.on(lambda: votes)

    seats = {asyncio.create_task(seat(approver, request)) for approver in DEPUTIES}
    while sum(votes.values()) < NEEDED <= sum(votes.values()) + len(seats):
        filled, seats = await asyncio.wait(seats, return_when=asyncio.FIRST_COMPLETED)
        votes.update(task.result() for task in filled)
    for task in seats:
        task.cancel()

    if sum(votes.values()) < NEEDED:
        return "refused"
    await transfer(request)
    return "paid"
