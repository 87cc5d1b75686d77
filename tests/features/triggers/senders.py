"""Requests as each sender makes them, signed by its own library where it has one."""

import hmac
import time
from base64 import b64encode
from datetime import UTC, datetime

from slack_sdk.signature import SignatureVerifier
from standardwebhooks import Webhook
from stripe import WebhookSignature

from retoma.v1 import triggers_pb2 as service

FORM = {"Content-Type": "application/x-www-form-urlencoded"}


def secret_for(word):
    """A secret that every scheme takes."""
    return "whsec_" + b64encode(word.encode().ljust(24, b"a")).decode()


SECRET = secret_for("first")


def stripe(body, secret=SECRET, *, id="", age=0):
    at = int(time.time() - age)
    return {"Stripe-Signature": WebhookSignature.generate_signature_header(body, secret, at)}


def github(body, secret=SECRET, *, id="d-1", kind="issues"):
    signature = hmac.digest(secret.encode(), body.encode(), "sha256").hex()
    return {
        "X-Hub-Signature-256": f"sha256={signature}",
        "X-GitHub-Delivery": id,
        "X-GitHub-Event": kind,
    }


def slack(body, secret=SECRET, *, id="", age=0):
    at = str(int(time.time() - age))
    signature = SignatureVerifier(secret).generate_signature(timestamp=at, body=body)
    return {"X-Slack-Signature": signature, "X-Slack-Request-Timestamp": at}


def standard(body, secret=SECRET, *, id="d-1", age=0):
    at = int(time.time() - age)
    signature = Webhook(secret).sign(id, datetime.fromtimestamp(at, UTC), body)
    return {"webhook-id": id, "webhook-timestamp": str(at), "webhook-signature": signature}


SIGNERS = {it.__name__: it for it in (stripe, github, slack, standard)}


def create(client, name, scheme, secret=SECRET, **fields):
    scheme = f"SCHEME_{scheme.upper()}"
    request = service.CreateWebhookRequest(id=name, scheme=scheme, secret=secret, **fields)
    return client._connection.call("CreateWebhook", request)


def rotate(client, name, secret, **fields):
    request = service.RotateWebhookRequest(id=name, secret=secret, **fields)
    return client._connection.call("RotateWebhook", request)
