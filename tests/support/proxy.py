"""Network faults on loopback: a TCP proxy, and a transport that loses chosen messages."""

import asyncio
import socket
import struct
import threading
from collections import Counter
from contextlib import suppress
from time import monotonic
from urllib.parse import parse_qs, urlencode, urlsplit, urlunsplit

from retoma import Unavailable
from retoma._shared.methods import METHODS


class Proxy:
    """`with Proxy("127.0.0.1:7466") as proxy` forwards `proxy.address` to that target.

    The target may also be the path of a Unix socket, and may be changed. The proxy has a thread of
    its own, so it works while the test's event loop is blocked. Its methods act before they return.
    """

    def __init__(self, target):
        self.target = target
        # How many connections it has forwarded.
        self.connections = 0
        # The bytes a second that each connection carries each way, if that is limited.
        self.rate = None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._flowing = asyncio.Event()
        self._flowing.set()
        self._links = set()
        self._refusing = self._swallowing = False

    @classmethod
    def for_database(cls, url):
        """A proxy in front of Postgres. Connect to its `.url`."""
        parts = urlsplit(url)
        query = {name: values[0] for name, values in parse_qs(parts.query).items()}
        host, port = query.pop("host", parts.hostname), query.pop("port", parts.port or 5432)
        proxy = cls(f"{host}/.s.PGSQL.{port}" if host.startswith("/") else f"{host}:{port}")
        proxy._url = parts._replace(query=urlencode(query))
        return proxy

    @property
    def url(self):
        user, at, _ = self._url.netloc.rpartition("@")
        return urlunsplit(self._url._replace(netloc=f"{user}{at}{self.address}"))

    def cut(self, *, refuse=False):
        """Reset every open connection. With `refuse`, reset new ones too until `heal`."""
        self._call(self._cut(refuse))

    def pause(self):
        """Hold all bytes until `heal`. None is lost."""
        self._call(self._set(flowing=False))

    def black_hole(self):
        """Swallow all bytes, and closes too. Connections that it touches stay dead until `cut`."""
        self._call(self._set(swallowing=True))

    def forget_idle(self, seconds):
        """Silence the connections that have been idle for so long, and return their number."""
        return self._call(self._forget_idle(seconds))

    def heal(self):
        self._call(self._set())

    def __enter__(self):
        self._thread.start()
        self._server = self._call(asyncio.start_server(self._serve, "127.0.0.1", 0))
        self.port = self._server.sockets[0].getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        return self

    def __exit__(self, *_):
        self._call(self._close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _call(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _set(self, *, flowing=True, swallowing=False):
        self._refusing, self._swallowing = False, swallowing
        (self._flowing.set if flowing else self._flowing.clear)()
        for link in self._links:
            link.dead |= swallowing

    async def _forget_idle(self, seconds):
        idle = [link for link in self._links if monotonic() - link.used_at >= seconds]
        for link in idle:
            link.dead = True
        return len(idle)

    async def _cut(self, refuse):
        self._refusing = refuse
        links = list(self._links)
        for link in links:
            link.reset()
        await asyncio.gather(*(link.task for link in links), return_exceptions=True)

    async def _close(self):
        self._server.close()
        await self._cut(refuse=True)
        await asyncio.sleep(0)

    async def _serve(self, reader, writer):
        link = _Link(writer, dead=self._swallowing)
        self._links.add(link)
        try:
            if self._refusing:
                link.reset()
                return
            if self.target.startswith("/"):
                far_reader, far_writer = await asyncio.open_unix_connection(self.target)
            else:
                far_reader, far_writer = await asyncio.open_connection(*self.target.rsplit(":", 1))
            link.writers.append(far_writer)
            self.connections += 1
            await asyncio.gather(
                self._pump(link, reader, far_writer), self._pump(link, far_reader, writer)
            )
        except (OSError, asyncio.CancelledError):
            pass
        finally:
            self._links.discard(link)
            for each in link.writers:
                each.close()

    async def _pump(self, link, reader, writer):
        with suppress(OSError):
            while data := await reader.read(4096 if self.rate else 65536):
                link.used_at = monotonic()
                await self._flowing.wait()
                if self.rate:
                    await asyncio.sleep(len(data) / self.rate)
                if not link.dead:
                    writer.write(data)
                    await writer.drain()
        await self._flowing.wait()
        if not link.dead:
            writer.close()


class _Link:
    def __init__(self, writer, dead):
        self.task = asyncio.current_task()
        self.writers = [writer]
        self.dead = dead
        self.used_at = monotonic()

    def reset(self):
        for writer in self.writers:
            with suppress(OSError):
                linger = struct.pack("ii", 1, 0)
                writer.get_extra_info("socket").setsockopt(
                    socket.SOL_SOCKET, socket.SO_LINGER, linger
                )
            writer.transport.abort()
        if self.task is not asyncio.current_task():
            self.task.cancel()


class LossyTransport:
    """Wraps a client's transport, and so its workers', before their first call.

        lossy = LossyTransport.around(client)
        lossy.drop_reply("Poll", when=lambda delivery: delivery.tasks)

    A lost message looks like a broken connection. `method` is an RPC's name, also for a call that
    travels on the `Session` or `Report` stream. `when` sees the message that would be lost.
    """

    def __init__(self, inner):
        self._inner = inner
        self._rules = []
        # Both by method.
        self.dropped = Counter()
        self.sent = Counter()

    @classmethod
    def around(cls, client):
        lossy = client._connection.transport = cls(client._connection.transport)
        return lossy

    def drop_request(self, method, *, when=None, times=1):
        """The server never hears the call."""
        self._rules.append(["request", method, when, times])

    def drop_reply(self, method, *, when=None, times=1):
        """The server acts on the call, and the caller never hears so."""
        self._rules.append(["reply", method, when, times])

    def heal(self):
        self._rules.clear()

    def _passed(self, way, method, message):
        for rule in self._rules:
            if rule[:2] == [way, method] and rule[3] > 0 and (not rule[2] or rule[2](message)):
                rule[3] -= 1
                self.dropped[method] += 1
                raise Unavailable(f"the {way} of {method} was lost")
        self.sent[method] += way == "request"
        return message

    async def call(self, method, request, timeout):
        self._passed("request", method, request)
        return self._passed("reply", method, await self._inner.call(method, request, timeout))

    def call_blocking(self, method, request, timeout):
        self._passed("request", method, request)
        return self._passed("reply", method, self._inner.call_blocking(method, request, timeout))

    def duplex(self, method):
        return _LossyDuplex(self._passed, method, self._inner.duplex(method))

    async def close(self):
        await self._inner.close()


class _LossyDuplex:
    def __init__(self, passed, method, inner):
        self._passed = passed
        self._method = method
        self._inner = inner
        self._calls = {}
        self._broken = asyncio.get_running_loop().create_future()

    async def write(self, message):
        if self._broken.done():
            return
        try:
            if self._method != "Report" or message.reports:
                self._passed("request", self._method, message)
            if self._method == "Report" and message.HasField("poll"):
                self._passed("request", "Poll", message.poll)
            for call in message.calls if self._method == "Session" else ():
                if call.method in METHODS:
                    self._calls[call.id] = call.method
                    request = METHODS[call.method].request.FromString(call.request)
                    self._passed("request", call.method, request)
        except Unavailable as loss:
            self._broken.set_result(loss)
        else:
            await self._inner.write(message)

    async def read(self):
        reading = asyncio.ensure_future(self._inner.read())
        try:
            await asyncio.wait([reading, self._broken], return_when=asyncio.FIRST_COMPLETED)
        finally:
            reading.cancel()
            reading.add_done_callback(lambda task: task.cancelled() or task.exception())
        if self._broken.done():
            raise self._broken.result()
        message = reading.result()
        if self._method != "Report" or message.accepted or message.refused or message.retry:
            self._passed("reply", self._method, message)
        if self._method == "Report" and message.HasField("polled"):
            self._passed("reply", "Poll", message.polled)
        for reply in message.replies if self._method == "Session" else ():
            if method := self._calls.get(reply.id):
                self._passed("reply", method, METHODS[method].response.FromString(reply.response))
        return message

    def close(self):
        self._inner.close()
