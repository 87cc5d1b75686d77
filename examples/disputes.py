"""A signed dispute event from Stripe starts the refund agent, with no web service of your own.

    python examples/payments.py &
    retoma dev examples/disputes.py

    echo whsec_example | retoma webhook create stripe --scheme stripe --secret-file -
    python examples/disputes.py whsec_example       # signs and posts an event, as Stripe would
    retoma webhook deliveries stripe
    retoma signal refund-A-1042 approve '{"approved": true}'

The agent answers an inquiry, which a refund still settles. If the dispute is closed before anybody
approves, that event cancels the run, and nothing is paid. Stripe may deliver the two events in
either order, so a real agent also asks it for the dispute's status just before it pays.
"""

import hmac
import json
import os
import sys
import time
from urllib.request import Request, urlopen

from pydantic import BaseModel

# A worker serves what this module has, so these are imported by name.
from refund_agent import (  # noqa: F401
    Ticket,
    issue_refund,
    payments,
    propose_refund,
    refund_agent,
    request_review,
)

from retoma import Signal, Trigger, workflow


class Dispute(BaseModel):
    id: str
    amount: int
    reason: str
    status: str
    metadata: dict[str, str]


class Data(BaseModel):
    object: Dispute


class DisputeEvent(BaseModel):
    """The parts of Stripe's event that are needed here. Its other fields are ignored."""

    type: str
    data: Data


stripe = Signal("stripe", DisputeEvent)  # the webhook's name

RUN_ID = "dispute-{data.object.id}"
INQUIRY = {"type": "charge.dispute.created", "data.object.status": "warning_needs_response"}


@workflow(
    start_on=[Trigger(stripe, match=INQUIRY, id=RUN_ID)],
    cancel_on=[Trigger(stripe, match={"type": "charge.dispute.closed"}, id=RUN_ID)],
)
async def answer_dispute(event: DisputeEvent) -> str:
    dispute = event.data.object
    order_id = dispute.metadata.get("order_id", dispute.id)
    message = "Charged twice" if dispute.reason == "duplicate" else f"Disputed: {dispute.reason}"
    ticket = Ticket(order_id=order_id, message=message, paid_cents=dispute.amount)
    return await refund_agent.options(id=f"refund-{order_id}")(ticket)


def send_example(secret: str) -> None:
    dispute = {
        "id": "dp_1",
        "amount": 4200,
        "reason": "duplicate",
        "status": "warning_needs_response",
        "metadata": {"order_id": "A-1042"},
    }
    event = {"id": "evt_1", "type": "charge.dispute.created", "data": {"object": dispute}}
    body, at = json.dumps(event).encode(), int(time.time())
    signature = hmac.digest(secret.encode(), b"%d.%s" % (at, body), "sha256").hex()
    headers = {"Content-Type": "application/json", "Stripe-Signature": f"t={at},v1={signature}"}
    server = os.environ.get("RETOMA_HTTP_URL", "http://127.0.0.1:7467")
    with urlopen(Request(f"{server}/webhooks/stripe", body, headers)) as response:
        print(response.status, response.reason)


if __name__ == "__main__":
    send_example(sys.argv[1])
