"""Knows how each sender of webhooks signs, names and wraps its deliveries."""

from retoma.v1 import triggers_pb2 as schemes
from retoma_server.core.senders.base import Sender
from retoma_server.core.senders.github import GitHub
from retoma_server.core.senders.slack import Slack
from retoma_server.core.senders.standard import Standard
from retoma_server.core.senders.stripe import Stripe
from retoma_server.core.senders.url import SecretAddress

SENDERS: dict[int, Sender] = {
    schemes.SCHEME_STRIPE: Stripe(),
    schemes.SCHEME_GITHUB: GitHub(),
    schemes.SCHEME_SLACK: Slack(),
    schemes.SCHEME_STANDARD: Standard(),
    schemes.SCHEME_URL: SecretAddress(),
}
