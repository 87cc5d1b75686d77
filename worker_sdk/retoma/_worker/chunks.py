"""Sends an attempt's chunks to the server, in order and one batch at a time."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

from retoma._worker.reporter import Reporter
from retoma.v1.history_pb2 import Chunk
from retoma.v1.worker_service_pb2 import Report, Task

# An emitter waits while this much is unsent, and a batch ends with the chunk that passes it.
_BUFFER_BYTES = 256 * 1024
# Awaiting this lets the event loop run, so that a leftover loop of emits cannot hold it.
_DROPPED: Future[None] = Future()
_DROPPED.set_result(None)


class ChunkSender:
    """Buffers and sends one attempt's chunks.

    `put` may be called from any thread, and the rest from the worker's event loop.
    """

    def __init__(
        self,
        task: Task,
        reporter: Reporter,
        loop: asyncio.AbstractEventLoop,
        refused: Callable[[], None],
    ) -> None:
        self._task = task
        self._reporter = reporter
        self._loop = loop
        self._refused = refused
        self._lock = threading.Lock()
        self._unsent: deque[Chunk] = deque()
        self._unsent_bytes = self._sent = 0
        # A batch is about to be sent, or awaits its receipt.
        self._busy = False
        self._closed = False
        self._waiting: list[Future[None]] = []
        self._when_empty: Callable[[], None] | None = None

    def put(self, chunk: Chunk) -> Future[None] | None:
        """Queue a chunk. If the buffer is full, return a future to wait for before the next."""
        with self._lock:
            if self._closed:
                return _DROPPED
            self._unsent.append(chunk)
            self._unsent_bytes += chunk.ByteSize()
            if not self._busy:
                self._busy = True
                self._send_soon()
            if self._unsent_bytes < _BUFFER_BYTES:
                return None
            self._waiting.append(Future())
            return self._waiting[-1]

    def finish(self, then: Callable[[], None]) -> None:
        """Take no more, and call `then` once the server has answered for all that was put."""
        with self._lock:
            self._closed = True
            if self._busy:
                self._when_empty = then
                return
        then()

    def discard(self) -> None:
        """Drop the unsent chunks and take no more, because the attempt no longer counts."""
        with self._lock:
            self._closed = True
            self._unsent.clear()
            self._unsent_bytes = 0
            self._make_room()

    def _send_soon(self) -> None:
        if asyncio._get_running_loop() is self._loop:
            self._loop.call_soon(self._send)
        else:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._send)

    def _send(self) -> None:
        report = Report(run=self._task.run)
        batch, size = report.emission, 0
        with self._lock:
            while self._unsent and size < _BUFFER_BYTES:
                size += self._unsent[0].ByteSize()
                batch.chunks.append(self._unsent.popleft())
            self._unsent_bytes -= size
            self._busy = bool(size)
            if self._unsent_bytes < _BUFFER_BYTES:
                self._make_room()
        if size:
            batch.step, batch.claim, batch.after = self._task.step, self._task.claim, self._sent
            self._sent += len(batch.chunks)
            self._reporter.send(report, self._answered)
        elif (then := self._when_empty) is not None:
            self._when_empty = None
            then()

    def _answered(self, accepted: bool) -> None:
        if not accepted:
            self.discard()
            self._refused()
        self._send()

    def _make_room(self) -> None:
        while self._waiting:
            if (room := self._waiting.pop()).set_running_or_notify_cancel():
                room.set_result(None)
