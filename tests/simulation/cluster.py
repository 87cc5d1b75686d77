"""Real engines and workers, and the ways in which they are lost."""

import asyncio
import copy
from contextlib import suppress
from math import inf

from retoma import Client, RetomaError, Worker
from retoma._context import running_instance
from retoma.testing._transport import LocalTransport
from retoma_server.api.caller import Caller
from retoma_server.api.surface import Api
from retoma_server.engine.config import Config
from retoma_server.engine.engine import Engine
from tests.simulation import programs
from tests.simulation.database import Link
from tests.simulation.determinism import Process
from tests.simulation.network import Network

UNFIT = "this worker has the wrong code"


class Server:
    def __init__(self, store, weather):
        dice = weather.dice
        # That only some servers hear hints is a fault.
        deaf = dice.random() < 0.03
        self.link = Link(store, weather, deaf=weather.deaf if weather.fair else deaf)
        self.process = Process()
        self.engine = Engine(self.link, Config(cache_size=dice.choice([0, 8, 1000, 1000])))
        self.api = self.process.context.run(Api, self.engine)
        self.transport = LocalTransport(self.api, Caller())
        if not weather.fair and dice.random() < 0.4:
            # Only scans then fire its timers, late, so that other inputs often find one overdue.
            self.engine.timers.wheel._fire = lambda runs: None
        self.up = False
        self._handlers = set()

    def handle(self, work):
        """A task that ends with the process."""
        task = self.process.spawn(work)
        self._handlers.add(task)
        task.add_done_callback(self._handlers.discard)
        if not self.up:
            task.cancel()
        return task

    def haunt(self, delay, serve):
        """Serve a message again later, with nobody to hear the answer."""

        async def again():
            await asyncio.sleep(delay)
            with suppress(RetomaError):
                await serve()

        self.handle(again())

    async def stop(self, *, crash):
        if crash:
            self.link.cut_until = inf
        else:
            await self.process.spawn(self.engine.drain())
        self.up, self.engine.stopping = False, True
        for task in self._handlers:
            task.cancel()
        await self.engine.stop()
        self.link.cut_until = inf


class Cluster:
    def __init__(self, store, weather, spawn):
        self._store = store
        self._weather = weather
        self._dice = weather.dice
        self._spawn = spawn
        self._loop = asyncio.get_running_loop()
        self.servers = [Server(store, weather) for _ in range(2)]
        self._restarting = set()
        self._workers = []

    def start(self):
        for index in range(len(self.servers)):
            self._spawn(self._start_server(index))
        for _ in range(self._dice.choice([1, 2, 2, 3])):
            self._start_worker()

    def connect(self):
        client = Client._over(Network(self.servers, self._weather))
        client._connection.patience = inf
        return client

    def strike(self):
        """One fault. Each ends by itself, within a few leases."""
        faults = [
            self._crash_server,
            self._restart_server,
            self._cut_server_off,
            self._pause_server,
            self._crash_database,
            self._crash_worker,
            self._restart_worker,
            self._cut_worker_off,
            self._pause_worker,
            self._deploy_wrong_code,
        ]
        fault = self._dice.choice(faults)
        self._weather.counts[fault.__name__.strip("_").replace("_", " ")] += 1
        self._spawn(fault(self._dice.choice([0.1, 1, 3, 9])))

    # Servers

    async def _start_server(self, index):
        while True:
            if (server := self.servers[index]).engine.stopping:
                server = self.servers[index] = Server(self._store, self._weather)
            try:
                await server.process.spawn(server.engine.start())
            except RetomaError:
                await server.stop(crash=True)
            else:
                server.up = True
                return

    async def _crash_server(self, seconds, crash=True):
        index = self._dice.randrange(len(self.servers))
        if self.servers[index].up and index not in self._restarting:
            self._restarting.add(index)
            await self.servers[index].stop(crash=crash)
            await asyncio.sleep(seconds)
            await self._start_server(index)
            self._restarting.remove(index)

    async def _restart_server(self, seconds):
        await self._crash_server(seconds, crash=False)

    async def _cut_server_off(self, seconds):
        self._cut(self._dice.choice(self.servers).link, seconds)

    async def _pause_server(self, seconds):
        await self._dice.choice(self.servers).process.pause(seconds)

    async def _crash_database(self, seconds):
        for server in self.servers:
            self._cut(server.link, seconds)

    def _cut(self, link, seconds):
        link.cut_until = max(link.cut_until, self._loop.time() + seconds)

    # Workers

    def _start_worker(self, *, fit=True):
        dice, client = self._dice, self.connect()
        worker = Worker(
            client,
            programs,
            concurrency=dice.choice([4, 500, 500]),
            cache_size=dice.choice([0, 2, 1000, 1000]),
            grace=dice.choice([0, 1]),
            verify=dice.random() < 0.2,
        )
        if not fit:
            wrong = worker._registry.workflows["program"] = copy.copy(programs.program)
            wrong.fn = _refuse
        life = programs.Life()

        async def serve():
            programs.current_life.set(life)
            await worker.run()

        entry = life.process.context.run(self._spawn, serve()), client._connection.transport, life
        if fit:
            self._workers.append(entry)
        return entry

    async def _crash_worker(self, seconds, crash=True):
        if self._workers:
            task, network, life = self._workers.pop(self._dice.randrange(len(self._workers)))
            if crash:
                network.cut_until, life.crashed = inf, True
            life.drained = not crash
            task.cancel()
            await asyncio.sleep(seconds)
            self._start_worker()

    async def _restart_worker(self, seconds):
        await self._crash_worker(seconds, crash=False)

    async def _cut_worker_off(self, seconds):
        if self._workers:
            self._cut(self._dice.choice(self._workers)[1], seconds)

    async def _pause_worker(self, seconds):
        if self._workers:
            await self._dice.choice(self._workers)[2].process.pause(seconds)

    async def _deploy_wrong_code(self, seconds):
        task, _, life = self._start_worker(fit=False)
        await asyncio.sleep(seconds)
        life.drained = True
        task.cancel()
        self._start_worker()


async def _refuse(*_):
    running_instance().loop.refuse(UNFIT)
