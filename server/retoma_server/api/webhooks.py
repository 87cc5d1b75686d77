"""Serves the calls that create, rotate, delete and list webhooks."""

from retoma._shared.errors import InvalidArgument, NotFound
from retoma._shared.templates import parts_of
from retoma.v1 import triggers_pb2 as service
from retoma.v1.history_pb2 import Empty
from retoma.v1.triggers_pb2 import Webhook, WebhookKey, WebhookState
from retoma_server.api.caller import Caller
from retoma_server.api.checks import Checks
from retoma_server.api.replies import keeps_reply
from retoma_server.core import webhooks
from retoma_server.core.senders import SENDERS
from retoma_server.core.senders.base import bad_secret
from retoma_server.engine.engine import Engine
from retoma_server.store.webhooks import WebhookRow

_LONGEST_SECRET = 1000


class Webhooks:
    """Manages webhooks. The caller gives each secret, so no reply ever has to hold one."""

    def __init__(self, engine: Engine, checks: Checks) -> None:
        self._engine = engine
        self._checks = checks

    @keeps_reply(Webhook)
    async def create_webhook(
        self, caller: Caller, request: service.CreateWebhookRequest
    ) -> Webhook:
        name, now = webhooks.checked_name(request.id), self._engine.clock.now()
        if request.scheme not in SENDERS:
            raise InvalidArgument("choose a scheme: stripe, github, slack, standard or url")
        self._checks.labels(request.labels)
        for label, template in request.labels.items():
            parts_of(template, f"label {label!r}")
        key = _key_of(request.scheme, request.secret)
        webhook = Webhook(
            id=name,
            scheme=request.scheme,
            namespace=caller.namespace,
            labels=request.labels,
            created_at=now,
        )
        while not await self._save(WebhookState(webhook=webhook, keys=[WebhookKey(key=key)]), None):
            if (row := await self._engine.store.webhooks.get(caller.namespace, name)) is None:
                continue
            state = WebhookState.FromString(row.body)
            has = state.webhook.scheme, state.webhook.labels, state.keys[0].key
            if has != (webhook.scheme, webhook.labels, key):
                raise InvalidArgument(
                    f"webhook {name!r} exists already, with another scheme, secret or labels: "
                    "rotate it, delete it, or choose another name"
                )
            return webhooks.described(state, now)
        return webhook

    @keeps_reply(Webhook)
    async def rotate_webhook(
        self, caller: Caller, request: service.RotateWebhookRequest
    ) -> Webhook:
        name, overlap = webhooks.checked_name(request.id), webhooks.USUAL_OVERLAP
        if request.HasField("overlap"):
            overlap = self._checks.seconds(request.overlap, "the overlap")
        while row := await self._engine.store.webhooks.get(caller.namespace, name):
            state, now = WebhookState.FromString(row.body), self._engine.clock.now()
            webhooks.rotate(state, _key_of(state.webhook.scheme, request.secret), overlap, now)
            if await self._save(state, row.version):
                return webhooks.described(state, now)
        raise NotFound(f"there is no webhook {name!r}: `retoma webhook list` lists those there are")

    @keeps_reply(Empty)
    async def delete_webhook(self, caller: Caller, request: service.DeleteWebhookRequest) -> Empty:
        await self._engine.store.webhooks.delete(
            caller.namespace, webhooks.checked_name(request.id)
        )
        return Empty()

    async def list_webhooks(self, caller: Caller, request: Empty) -> service.WebhookList:
        rows, now = (
            await self._engine.store.webhooks.all(caller.namespace),
            self._engine.clock.now(),
        )
        states = (WebhookState.FromString(row.body) for row in rows)
        return service.WebhookList(webhooks=[webhooks.described(it, now) for it in states])

    async def _save(self, state: WebhookState, replacing: bytes | None) -> bool:
        webhook, version = state.webhook, self._engine.new_key()
        row = WebhookRow(webhook.namespace, webhook.id, version, state.SerializeToString())
        return await self._engine.store.webhooks.put(row, replacing)


def _key_of(scheme: int, secret: str) -> bytes:
    if not 0 < len(secret) <= _LONGEST_SECRET or not secret.isprintable():
        raise bad_secret(f"give one line of up to {_LONGEST_SECRET:,} characters")
    return SENDERS[scheme].key_of(secret)
