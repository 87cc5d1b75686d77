"""Reads Stripe's webhooks."""

import re
from collections.abc import Sequence

from msgspec import Struct

from retoma_server.core.senders import base
from retoma_server.core.senders.base import Delivery, Request, Sender


class _Event(Struct):
    """Holds the id that Stripe keeps through all its attempts to deliver an event."""

    id: str


class Stripe(Sender):
    """Checks `Stripe-Signature`, which has a time and a `v1` signature for each live secret."""

    def key_of(self, secret: str) -> bytes:
        if not re.fullmatch(r"whsec_[\w+/-]+=*", secret):
            raise base.bad_secret(
                "give only the endpoint's signing secret, which begins with whsec_"
            )
        return secret.encode()

    def read(self, request: Request, keys: Sequence[bytes], now: float) -> Delivery:
        parts = base.header(request, "Stripe-Signature").split(",")
        pairs = [part.strip().partition("=") for part in parts]
        timestamp = next((value for name, _, value in pairs if name == "t"), "")
        given = (value for name, _, value in pairs if name == "v1")
        base.check_signature(given, keys, base.signed(f"{timestamp}.", request.body), bytes.hex)
        base.check_time(timestamp, now)
        text = base.text_of(request)
        return Delivery(text, base.envelope(text, _Event).id)
