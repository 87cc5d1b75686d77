"""Reads the webhooks of senders that cannot sign, and are known by a secret address."""

import hmac
import re
from collections.abc import Sequence
from hashlib import sha256

from retoma._shared.errors import Unauthenticated
from retoma_server.core.senders import base
from retoma_server.core.senders.base import Delivery, Request, Sender


class SecretAddress(Sender):
    """Checks the last part of the address. Only its hash is stored."""

    def key_of(self, secret: str) -> bytes:
        if not re.fullmatch(r"[A-Za-z0-9_-]{20,}", secret):
            raise base.bad_secret("give at least 20 random letters, digits, '_' and '-'")
        return sha256(secret.encode()).digest()

    def read(self, request: Request, keys: Sequence[bytes], now: float) -> Delivery:
        given = sha256(request.secret.encode(errors="replace")).digest()
        if not any(hmac.compare_digest(given, key) for key in keys):
            raise Unauthenticated("the address lacks this webhook's secret: copy it whole")
        form = base.form_of(request)
        text = base.text_of(request) if form is None else base.json_of(form)
        return Delivery(text or "true", request.headers.get("idempotency-key", ""))
