"""Reads Slack's events, slash commands and interactions."""

import re
from collections.abc import Sequence
from hashlib import sha256

from msgspec import Struct

from retoma_server.core.senders import base
from retoma_server.core.senders.base import Delivery, Handshake, Request, Sender

_SSL_CHECK = re.compile(rb"(\w+=[^&]*&){0,9}ssl_check=1(&\w+=[^&]*){0,9}")


class _Message(Struct):
    """Holds the fields by which Slack's requests are told apart."""

    type: str | None = None
    challenge: str | None = None
    # An event keeps its id through retries. A command or an interaction has the other.
    event_id: str | None = None
    trigger_id: str | None = None


class Slack(Sender):
    """Checks `X-Slack-Signature`, which covers `X-Slack-Request-Timestamp` and the body."""

    def key_of(self, secret: str) -> bytes:
        if not re.fullmatch(r"[\w+/]+=*", secret):
            raise base.bad_secret("give only the app's signing secret, with no name or quotes")
        return secret.encode()

    def read(self, request: Request, keys: Sequence[bytes], now: float) -> Delivery | Handshake:
        # Slack tests the certificate of a command's address with a form that need not be signed.
        if len(request.body) < 1000 and _SSL_CHECK.fullmatch(request.body):
            return Handshake()
        given = base.header(request, "X-Slack-Signature")
        timestamp = base.header(request, "X-Slack-Request-Timestamp")
        content = base.signed(f"v0:{timestamp}:", request.body)
        base.check_signature([given], keys, content, lambda mac: f"v0={mac.hex()}")
        base.check_time(timestamp, now)
        if (form := base.form_of(request)) is None:
            text = base.text_of(request)
        else:
            text = form["payload"][0] if "payload" in form else base.json_of(form)
        message = base.envelope(text, _Message)
        if message.type == "url_verification":
            return Handshake(message.challenge or "")
        # With no id at all, at least a copy of this very request is known as a repeat.
        return Delivery(text, message.event_id or message.trigger_id or sha256(content).hexdigest())
