"""Real servers and workers in the test's own process, on real Postgres and gRPC."""

from contextlib import AsyncExitStack

from retoma import Client, Worker
from retoma_server.engine.config import Config
from retoma_server.server import Server, Settings


class Cluster:
    """Everything that it starts is stopped with it, or earlier by `stop`."""

    def __init__(self, database_url, **worker_defaults):
        self.database_url = database_url
        self._worker_defaults = {"grace": 0, **worker_defaults}
        self._running = []

    async def server(self, *, engine=None, **settings) -> Server:
        settings = {"database_url": self.database_url, "port": 0, "http_port": 0, **settings}
        return await self._enter(Server(Settings(engine=engine or Config(), **settings)))

    async def connect(self, *servers, **options) -> Client:
        return await self._enter(Client(",".join(s.address for s in servers), **options))

    async def start(self, **settings):
        """One server, as `.main`, and `.client` connected to it."""
        self.main = await self.server(**settings)
        self.client = await self.connect(self.main)
        return self

    async def worker(self, *sources, client=None, **options) -> Worker:
        options = self._worker_defaults | options
        return await self._enter(Worker(client or self.client, *sources, **options))

    async def stop(self, thing):
        self._running.remove(thing)
        await thing.__aexit__(None, None, None)

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        # Workers first, to say goodbye; then clients, so that no call delays a server.
        order = {Server: 0, Client: 1, Worker: 2}
        async with AsyncExitStack() as stack:
            for thing in sorted(self._running, key=lambda thing: order[type(thing)]):
                stack.push_async_exit(thing)

    async def _enter(self, thing):
        await thing.__aenter__()
        self._running.append(thing)
        return thing
