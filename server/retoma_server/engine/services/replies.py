"""Tells waiting callers how their updates ended."""

import asyncio
from collections.abc import Iterable

from retoma._shared.errors import RetomaError, RunNotFound, Unavailable
from retoma._shared.protocol import has_ended
from retoma.v1.storage_pb2 import Hints, StoredReply
from retoma_server.core import replies
from retoma_server.core.run import Changes, Run
from retoma_server.engine.runtime import CUT_OFF, Runtime
from retoma_server.engine.service import Occasion, Service
from retoma_server.store.replies import UpdateId


class ReplyWaiters(Service):
    """Keeps the callers who wait for each update, and gives them its reply."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        # By run, and then by update.
        self._waiters: dict[bytes, dict[asyncio.Future[StoredReply], int]] = {}
        self._unchecked: set[bytes] = set()

    def start(self) -> None:
        self._check_soon = self._runtime.tasks.when(self._check)

    def __len__(self) -> int:
        return len(self._waiters)

    async def wait(self, key: bytes, number: int) -> StoredReply:
        """Wait for the end of an update that this server has just found to be open."""
        runtime = self._runtime
        runtime.check_staying()
        waiter: asyncio.Future[StoredReply] = asyncio.get_running_loop().create_future()
        waiters = self._waiters.setdefault(key, {})
        waiters[waiter] = number
        run = runtime.cache.get(key)
        if run is None or replies.item_of(run, number) is None or runtime.membership.peers:
            self._look_at([key])
        del run  # the cache must be able to let go of it
        try:
            return await waiter
        finally:
            del waiters[waiter]
            if not waiters:
                del self._waiters[key]

    def on_commit(self, run: Run, changes: Changes) -> None:
        if changes.replies:
            self._runtime.hints.send(Hints(replied=[run.key]))
            for number, reply in changes.replies.items():
                self._tell((run.key, number), reply)

    def on_hint(self, hints: Hints) -> None:
        self._look_at(hints.replied)

    def rescan(self, occasion: Occasion) -> None:
        if self._runtime.cut_off and occasion is Occasion.HEARTBEAT:
            self.fail_all(CUT_OFF)
        elif occasion is not Occasion.MEMBERSHIP:
            self._look_at(self._waiters)

    def fail_all(self, reason: str) -> None:
        """Send every waiting caller to another server."""
        for id in self._awaited(self._waiters):
            self._tell(id, Unavailable(reason))

    def _look_at(self, keys: Iterable[bytes]) -> None:
        self._unchecked |= self._waiters.keys() & keys
        if self._unchecked:
            self._check_soon()

    async def _check(self) -> None:
        keys, self._unchecked = self._unchecked, set()
        if not (wanted := self._awaited(keys)):
            return
        try:
            found = await self._runtime.store.replies.by_number(wanted)
        except BaseException:
            self._unchecked |= keys
            raise
        for id, body in found.items():
            gone = RunNotFound("the run has been deleted")
            self._tell(id, gone if body is None else StoredReply.FromString(body))

    def _awaited(self, keys: Iterable[bytes]) -> set[UpdateId]:
        return {(key, number) for key in keys for number in self._waiters.get(key, {}).values()}

    def _tell(self, id: UpdateId, news: StoredReply | RetomaError) -> None:
        for waiter, number in self._waiters.get(id[0], {}).items():
            if number != id[1] or waiter.done():
                continue
            if isinstance(news, RetomaError):
                waiter.set_exception(news)
            elif has_ended(news.described.status):
                waiter.set_result(news)
