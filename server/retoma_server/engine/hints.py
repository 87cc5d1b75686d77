"""Sends hints to other servers, in batches and outside the commits of data."""

from collections.abc import Iterable

from retoma.v1.storage_pb2 import Hints
from retoma_server.engine.membership import Membership
from retoma_server.engine.tasks import Tasks
from retoma_server.store.base import Store

_HINT_BYTES = 5000
# Hints that pile up past this are dropped: scans find what they would have told.
_MOST_PENDING = 20_000


class HintSender:
    """Gathers hints and sends them together. A hint that is lost only delays work."""

    def __init__(self, store: Store, membership: Membership) -> None:
        self._store = store
        self._membership = membership
        # Protobuf messages merge when concatenated. As keys, repeats fall away.
        self._pending: dict[bytes, None] = {}

    def start(self, tasks: Tasks) -> None:
        self._flush_soon = tasks.when(self._flush)

    def send(self, hints: Hints) -> None:
        if self._membership.peers and len(self._pending) < _MOST_PENDING:
            self._pending[hints.SerializeToString()] = None
            self._flush_soon()

    async def _flush(self) -> None:
        pending, self._pending = self._pending, {}
        sender = Hints(server=self._membership.server).SerializeToString()
        for chunk in _chunks(pending, _HINT_BYTES - len(sender)):
            await self._store.notify(sender + chunk)


def _chunks(parts: Iterable[bytes], most: int) -> Iterable[bytes]:
    chunk = b""
    for part in parts:
        if chunk and len(chunk) + len(part) > most:
            yield chunk
            chunk = b""
        if len(part) <= most:
            chunk += part
    if chunk:
        yield chunk
