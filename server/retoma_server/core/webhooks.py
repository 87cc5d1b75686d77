"""Keeps a webhook's secrets through their rotation, and labels its events."""

import re
from collections.abc import Mapping
from contextlib import suppress

from retoma._shared.errors import InvalidArgument
from retoma._shared.names import check_name
from retoma.v1.triggers_pb2 import Webhook, WebhookKey, WebhookState
from retoma_server.core import triggers

USUAL_OVERLAP = 24 * 3600.0

# A name is part of an address, so it has only what needs no escaping there.
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")
# Each one is tried on every request.
_MOST_KEYS = 5


def is_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def checked_name(name: str) -> str:
    if not is_name(name):
        raise InvalidArgument(
            f"{name!r:.80} cannot be a webhook's name: "
            "use up to 100 letters, digits, '.', '_' and '-'"
        )
    return name


def live_keys(state: WebhookState, now: float) -> list[bytes]:
    return [it.key for it in state.keys if not it.until or now < it.until]


def rotate(state: WebhookState, key: bytes, overlap: float, now: float) -> None:
    """Make `key` the newest, and end the others within `overlap`, or when they were to end."""
    earlier = [
        WebhookKey(key=it.key, until=min(it.until or now + overlap, now + overlap))
        for it in state.keys
        if it.key != key
    ]
    earlier = [it for it in earlier if now < it.until]
    if len(earlier) >= _MOST_KEYS:
        raise InvalidArgument(
            f"webhook {state.webhook.id!r} has {_MOST_KEYS} secrets that still work, which is the "
            "limit: wait for one to end, or rotate with no overlap"
        )
    if state.keys[0].key != key:
        state.webhook.rotated_at = now
    del state.keys[:]
    state.keys.extend([WebhookKey(key=key), *earlier])


def described(state: WebhookState, now: float) -> Webhook:
    """Return all that may be shown of a webhook."""
    webhook = Webhook()
    webhook.CopyFrom(state.webhook)
    webhook.overlap_until = max((it.until for it in state.keys if now < it.until), default=0.0)
    return webhook


def labels_for(webhook: Webhook, fields: Mapping[str, str], longest: int) -> dict[str, str]:
    """Fill in an event's labels. A sender has many kinds of event, so one may lack a label."""
    labels = {}
    for name, template in webhook.labels.items():
        with suppress(InvalidArgument):
            labels[name] = check_name(triggers.fill(template, fields), "a label", longest)
    return labels
