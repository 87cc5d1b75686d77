"""An agent proposes a refund, waits up to two days for a person, and pays once.

    python examples/payments.py &
    retoma dev examples/refund_agent.py

    retoma start refund_agent '{"order_id": "A-1042", "message": "Charged twice"}' --id A-1042
    retoma signal A-1042 approve '{"approved": true}'
    retoma show A-1042

With ANTHROPIC_API_KEY set, and `pip install anthropic`, a model makes the proposal.
"""

import os
from collections.abc import AsyncIterator

import aiohttp
from pydantic import BaseModel

from retoma import (
    FatalError,
    Signal,
    activity,
    activity_info,
    condition,
    log,
    resource,
    wait_for_event,
    workflow,
)

MODEL = os.environ.get("ANTHROPIC_MODEL", "claude-haiku-4-5")
MANAGER_THRESHOLD_CENTS = 50_000


class Ticket(BaseModel):
    order_id: str
    message: str
    paid_cents: int = 4200


class Proposal(BaseModel):
    amount_cents: int
    reason: str


class Plan(Proposal):
    proposed_by: str


class Decision(BaseModel):
    approved: bool
    comment: str | None = None


class Review(Decision):
    order_id: str


approve = Signal("approve", Decision)
reviewed = Signal("reviewed", Review)


# Activities do the I/O. Each is retried if it fails, and its result is recorded.


@resource
async def payments() -> AsyncIterator[aiohttp.ClientSession]:
    async with aiohttp.ClientSession(
        os.environ.get("PAYMENTS_URL", "http://127.0.0.1:7480")
    ) as http:
        yield http


@activity(timeout=60)
async def propose_refund(ticket: Ticket) -> Plan:
    if os.environ.get("ANTHROPIC_API_KEY"):
        proposal, author = await ask_model(ticket), MODEL
    else:
        proposal, author = apply_rule(ticket), "a fixed rule, not a model"
    # The customer wrote part of the prompt, so code and not the model sets the bounds.
    cents = max(0, min(proposal.amount_cents, ticket.paid_cents))
    return Plan(amount_cents=cents, reason=proposal.reason, proposed_by=author)


async def ask_model(ticket: Ticket) -> Proposal:
    import anthropic

    async with anthropic.AsyncAnthropic(max_retries=0) as client:  # Retoma does the retrying
        try:
            answer = await client.messages.parse(
                model=MODEL,
                max_tokens=500,
                system="Propose a fair refund for this support ticket. Give one short reason.",
                messages=[{"role": "user", "content": ticket.model_dump_json()}],
                output_format=Proposal,
            )
        except anthropic.APIStatusError as error:
            if error.status_code in (400, 401, 403, 404):
                raise FatalError(f"the model cannot be used: {error.message}") from None
            raise
    if answer.parsed_output is None:
        raise RuntimeError(f"the model gave no proposal ({answer.stop_reason})")
    return answer.parsed_output


def apply_rule(ticket: Ticket) -> Proposal:
    if "twice" in ticket.message.lower():
        return Proposal(amount_cents=ticket.paid_cents, reason="a double charge is paid back")
    return Proposal(amount_cents=ticket.paid_cents // 10, reason="a tenth, as goodwill")


@activity
async def request_review(ticket: Ticket, plan: Plan) -> None:
    """This is where you would post to a chat or send an email."""
    log.info("please review", order=ticket.order_id, cents=plan.amount_cents, reason=plan.reason)


@activity(timeout=30)
async def issue_refund(order_id: str, cents: int) -> str:
    # An activity may run more than once. The key is the same on every attempt.
    headers = {"Idempotency-Key": activity_info().idempotency_key}
    refund = {"order_id": order_id, "cents": cents}
    async with payments.get().post("/refunds", json=refund, headers=headers) as response:
        if response.status == 400:
            raise FatalError(await response.text())  # no retry would help
        if not response.ok:
            raise ConnectionError(f"payments answered {response.status}")
        return (await response.json())["id"]


# A workflow is plain async code. It survives any crash, and a wait costs no process.


@workflow(signals=[approve])
async def refund_agent(ticket: Ticket) -> str:
    """retoma signal A-1042 approve '{"approved": true}'"""
    plan = await propose_refund(ticket)
    if plan.amount_cents > MANAGER_THRESHOLD_CENTS:
        return "needs-manager"
    await request_review(ticket, plan)

    decisions: list[Decision] = []
    approve.on(decisions.append)
    if not await condition(lambda: bool(decisions), timeout="2 days") or not decisions[0].approved:
        return "closed"
    return await issue_refund(ticket.order_id, plan.amount_cents)


# The same agent with the other two ways to wait. Keep the one that suits you.


@workflow
async def refund_agent_by_hook(ticket: Ticket) -> str:
    """retoma resume refund:A-1042 '{"approved": true}'"""
    plan = await propose_refund(ticket)
    if plan.amount_cents > MANAGER_THRESHOLD_CENTS:
        return "needs-manager"
    prompt = f"Refund {plan.amount_cents / 100:.2f} EUR? Reason: {plan.reason}"
    hook = approve.hook(f"refund:{ticket.order_id}", prompt=prompt, expires="2 days")
    await request_review(ticket, plan)  # the hook exists before anyone is told

    decision = await hook.receive()
    if decision is None or not decision.approved:
        return "closed"
    return await issue_refund(ticket.order_id, plan.amount_cents)


@workflow
async def refund_agent_by_event(ticket: Ticket) -> str:
    """retoma publish reviewed '{"order_id": "A-1042", "approved": true}'"""
    plan = await propose_refund(ticket)
    if plan.amount_cents > MANAGER_THRESHOLD_CENTS:
        return "needs-manager"
    await request_review(ticket, plan)

    review = await wait_for_event(reviewed, match={"order_id": ticket.order_id}, timeout="2 days")
    if review is None or not review.approved:
        return "closed"
    return await issue_refund(ticket.order_id, plan.amount_cents)
