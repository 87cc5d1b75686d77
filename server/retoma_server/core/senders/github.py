"""Reads GitHub's webhooks."""

import json
from collections.abc import Sequence

from retoma._shared.errors import InvalidPayload
from retoma_server.core.senders import base
from retoma_server.core.senders.base import Delivery, Handshake, Request, Sender

# GitHub names the kind of event only in a header. Triggers match on fields, so it becomes this one.
_KIND = "github_event"


class GitHub(Sender):
    """Checks `X-Hub-Signature-256`, which covers the body alone and has no time."""

    def read(self, request: Request, keys: Sequence[bytes], now: float) -> Delivery | Handshake:
        given = base.header(request, "X-Hub-Signature-256")
        base.check_signature([given], keys, request.body, lambda mac: f"sha256={mac.hex()}")
        if (kind := base.header(request, "X-GitHub-Event")) == "ping":
            return Handshake()
        form = base.form_of(request)
        text = base.text_of(request) if form is None else form.get("payload", [""])[0].strip()
        if not text.startswith("{"):
            raise InvalidPayload(
                "the body is neither a JSON object nor a form with one in `payload`"
            )
        # As text, so that every number stays as it was sent.
        rest = text[1:].lstrip()
        comma = "" if rest.startswith("}") else ","
        text = f'{{"{_KIND}":{json.dumps(kind)}{comma}{rest}'
        return Delivery(text, base.header(request, "X-GitHub-Delivery"))
