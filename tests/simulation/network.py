"""A network that delays, loses, repeats and reorders messages, and breaks connections."""

import asyncio
from contextlib import suppress
from contextvars import Context

from retoma._shared.errors import DeadlineExceeded, RetomaError, Unavailable
from retoma._worker.lease import LeaseKeeper
from retoma.v1.worker_service_pb2 import RenewRequest
from retoma_server.api.caller import Caller
from tests.simulation.database import is_injected
from tests.simulation.programs import current_life

_LONGEST_DELAY = 4.0


class Network:
    """The transport of one client or worker. `servers` is the cluster's own, changing list."""

    def __init__(self, servers, weather):
        self.weather = weather
        self.cut_until = 0.0
        self.has_repeated = False
        self.loop = asyncio.get_running_loop()
        self._servers = servers
        self._current = weather.dice.randrange(len(servers))

    async def call(self, method, request, timeout):
        index, request = self._current, _copy(request)
        server = self._servers[index]

        async def serve():
            return await server.transport.call(method, request, timeout)

        if self.weather.strikes("repeated call"):
            self.has_repeated = True
            server.haunt(self.weather.dice.random() * _LONGEST_DELAY, serve)
        try:
            async with asyncio.timeout(timeout):
                await self._travel(index, server)
                reply = await self._served(index, server, serve())
                await self._travel(index, server)
                return reply
        except TimeoutError:
            if method == "Renew":
                self.move_on(index)
            raise DeadlineExceeded(f"{method} was not answered in time") from None

    def duplex(self, method):
        return _Duplex(self, self._current, self._servers[self._current], method)

    async def close(self):
        pass

    def loses(self, server):
        cut = not server.up or self.loop.time() < self.cut_until
        return cut or self.weather.strikes("lost message")

    def delay(self):
        return self.weather.delay("late message", _LONGEST_DELAY)

    def move_on(self, index):
        if self._current == index:
            self._current = (index + 1) % len(self._servers)
        return Unavailable("the connection broke")

    async def _travel(self, index, server):
        await asyncio.sleep(self.delay())
        if self.loses(server):
            await asyncio.sleep(0.1)
            raise self.move_on(index)

    async def _served(self, index, server, work):
        handler = server.handle(work)
        try:
            return await handler
        except RetomaError as error:
            if isinstance(error, Unavailable) or is_injected(str(error)):
                raise self.move_on(index) from None
            raise
        except asyncio.CancelledError:
            if asyncio.current_task().cancelling():
                raise
            raise self.move_on(index) from None


class _Duplex:
    """Ordered until it breaks. What was on its way may still arrive, after what replaces it."""

    def __init__(self, network, index, server, method):
        self._network = network
        self._index = index
        self._server = server
        self._method = method
        self._received = asyncio.Queue()
        self._broken = False
        self._arrivals = {"up": 0.0, "down": 0.0}
        self._channel = server.api.open(method, Caller())
        self._pump = server.handle(self._pump_replies())
        self._pump.add_done_callback(lambda _: self._break())

    async def write(self, message):
        if self._broken:
            return
        message, weather = _copy(message), self._network.weather
        if self._network.loop.time() >= self._network.cut_until and weather.strikes(
            "stale message"
        ):
            self._server.haunt(
                weather.dice.random() * _LONGEST_DELAY, lambda: self._arrive_stale(_copy(message))
            )
            # A waiting call is there twice only if its caller has tried again.
            if self._method == "Session":
                self._break()
        self._send("up", lambda it: self._channel.take(Caller(), _copy(it)), message)

    async def read(self):
        if (message := await self._received.get()) is None:
            await asyncio.sleep(0.1)
            raise self._network.move_on(self._index)
        return message

    def close(self):
        self._break()

    def _send(self, way, deliver, message):
        network = self._network

        def arrive():
            if network.loses(self._server):
                self._break()
            if not self._broken:
                with suppress(Unavailable):
                    return deliver(message)
                self._break()

        at = max(self._arrivals[way] + 1e-6, network.loop.time() + network.delay())
        self._arrivals[way] = at
        # A paused server reads its messages when it goes on.
        network.loop.call_at(
            at, arrive, context=self._server.process.context.copy() if way == "up" else Context()
        )

    async def _arrive_stale(self, message):
        """As if from an earlier connection, whose end the server is about to notice."""
        channel = self._server.api.open(self._method, Caller())
        try:
            channel.take(Caller(), message)
            await asyncio.sleep(0.05)
        finally:
            channel.close()

    async def _pump_replies(self):
        with suppress(Unavailable):
            while True:
                message = _copy(await self._channel.next())
                if self._method == "Session" and any(map(_is_rejection, message.replies)):
                    return
                self._send("down", self._received.put_nowait, message)

    def _break(self):
        if not self._broken:
            self._broken = True
            self._pump.cancel()
            self._channel.close()
            self._received.put_nowait(None)


class ThreadlessKeeper(LeaseKeeper):
    """Renews from a task, since a thread cannot follow virtual time."""

    def start(self):
        current_life.get().id = self._worker
        self._task = asyncio.create_task(self._keep_renewing())

    def stop(self):
        self._task.cancel()

    async def _keep_renewing(self):
        pause = 0.1
        while True:
            await asyncio.sleep(pause)
            asked_at, pause = self._loop.time(), 0.1
            with suppress(RetomaError):
                request = RenewRequest(worker=self._worker, held=self._held())
                delivery = await self._transport.call("Renew", request, self._lease / 3)
                self._deliver(delivery, asked_at)
                pause = self._lease / 6


def _is_rejection(reply):
    """The injected `Rejected` has nothing to do with a call's data, so its caller tries again."""
    return is_injected(reply.error.message) and reply.error.type != Unavailable.__name__


def _copy(message):
    return type(message).FromString(message.SerializeToString())
