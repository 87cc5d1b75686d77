"""Passes runs' chunks to their readers. One who keeps up is served with no query."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from retoma.v1.history_pb2 import Chunk
from retoma.v1.storage_pb2 import Chunks, Hints
from retoma_server.core.run import Changes, Run
from retoma_server.engine.runtime import Runtime
from retoma_server.engine.service import Occasion, Service
from retoma_server.store.streams import PAGE_BYTES, StreamStore


class Follower:
    """Tracks one reader's place in a run's streams, and reads the store when it falls behind."""

    def __init__(self, store: StreamStore, key: bytes, after: int) -> None:
        self._store = store
        self._key = key
        # Every chunk up to this offset has been taken, or is in `_fresh`.
        self._position = after
        self._fresh: list[Chunk] = []
        self._fresh_bytes = 0
        # The store may have chunks past the position.
        self._behind = True
        self._stirred = asyncio.Event()

    async def take(self) -> list[Chunk]:
        """Return the next chunks of all the run's streams, which may be none yet."""
        self._stirred.clear()
        while self._behind and not self._fresh:
            self._behind = False
            if bodies := await self._store.read(self._key, self._position):
                self._behind = True
                # Serialized messages merge when they are joined.
                self._keep(list(Chunks.FromString(b"".join(bodies)).chunks))
        fresh, self._fresh, self._fresh_bytes = self._fresh, [], 0
        return fresh

    async def wait(self) -> None:
        """Wait until something has happened since `take` began."""
        await self._stirred.wait()

    def offer(self, chunks: list[Chunk], size: int) -> None:
        if chunks[0].offset > self._position + 1 or self._fresh_bytes > PAGE_BYTES:
            self.fall_behind()  # a slow reader costs no memory
        else:
            self._keep(chunks)
            self._fresh_bytes += size
            self._stirred.set()

    def fall_behind(self, end: int | None = None) -> None:
        if end is None or end > self._position:
            self._behind = True
            self._stirred.set()

    def _keep(self, chunks: list[Chunk]) -> None:
        self._fresh += [chunk for chunk in chunks if chunk.offset > self._position]
        self._position = max(self._position, chunks[-1].offset)


class StreamFollowers(Service):
    """Keeps the readers of each run's streams, and passes new chunks to them."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._store = runtime.store.streams
        self._hints = runtime.hints
        self._by_run: dict[bytes, list[Follower]] = {}

    def start(self) -> None:
        self._check_soon = self._runtime.tasks.when(self._check)

    def __len__(self) -> int:
        return len(self._by_run)

    @contextmanager
    def follow(self, key: bytes, after: int) -> Iterator[Follower]:
        follower = Follower(self._store, key, after)
        followers = self._by_run.setdefault(key, [])
        followers.append(follower)
        try:
            yield follower
        finally:
            followers.remove(follower)
            if not followers:
                del self._by_run[key]

    def on_commit(self, run: Run, changes: Changes) -> None:
        if not changes.chunks:
            return
        self._hints.send(Hints(streamed=[run.key]))
        if followers := self._by_run.get(run.key):
            size = sum(chunk.ByteSize() for chunk in changes.chunks)
            for follower in followers:
                follower.offer(changes.chunks, size)

    def on_hint(self, hints: Hints) -> None:
        for key in hints.streamed:
            for follower in self._by_run.get(key, ()):
                follower.fall_behind()

    def rescan(self, occasion: Occasion) -> None:
        if self._by_run and occasion is not Occasion.MEMBERSHIP:
            self._check_soon()

    async def _check(self) -> None:
        for key, end in (await self._store.ends(list(self._by_run))).items():
            for follower in self._by_run.get(key, ()):
                follower.fall_behind(end)
