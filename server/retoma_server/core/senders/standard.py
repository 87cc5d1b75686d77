"""Reads Standard Webhooks that are signed with a shared secret."""

import hmac
from base64 import b64decode, b64encode
from collections.abc import Sequence

from retoma_server.core.senders import base
from retoma_server.core.senders.base import Delivery, Handshake, Request, Sender


class Standard(Sender):
    """Checks `webhook-signature`, which covers `webhook-id`, `webhook-timestamp` and the body."""

    def key_of(self, secret: str) -> bytes:
        try:
            text = secret.removeprefix("whsec_").rstrip("=")
            if key := b64decode(text + "=" * (-len(text) % 4), validate=True):
                return key
        except ValueError:
            pass
        raise base.bad_secret("give whsec_ and then base64; public keys (whpk_) are not supported")

    def read(self, request: Request, keys: Sequence[bytes], now: float) -> Delivery | Handshake:
        if challenge := request.headers.get("webhook-challenge"):
            # Under a derived key, so that the answer is never a signature for a delivery.
            key = hmac.digest(keys[0], b"wev-v1", "sha256")
            answer = _written(hmac.digest(key, base.signed(challenge, b""), "sha256"))
            return Handshake(headers={"webhook-challenge-response": answer})
        # Svix sends the same under its own names.
        prefix = "svix" if "svix-signature" in request.headers else "webhook"
        given, id, timestamp = (
            base.header(request, f"{prefix}-{name}") for name in ("signature", "id", "timestamp")
        )
        content = base.signed(f"{id}.{timestamp}.", request.body)
        base.check_signature(given.split(), keys, content, _written)
        base.check_time(timestamp, now)
        form = base.form_of(request)
        return Delivery(base.text_of(request) if form is None else base.json_of(form), id)


def _written(mac: bytes) -> str:
    return f"v1,{b64encode(mac).decode()}"
