"""Real engines and workers, and the ways in which they are lost."""

import asyncio
import copy
from contextlib import suppress
from math import inf

from retoma import Client, RetomaError, Worker
from retoma._replay.context import running_instance
from retoma.testing._transport import LocalTransport
from retoma_server.api.caller import Caller
from retoma_server.api.router import Api
from retoma_server.engine.config import Config
from retoma_server.engine.engine import Engine
from retoma_server.store.errors import Cause
from tests.simulation import programs
from tests.simulation.database import PASSING, Link, Spell
from tests.simulation.determinism import Process
from tests.simulation.network import Network
from tests.simulation.patching import replace
from tests.simulation.witness import UNFIT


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
            replace(self.engine.timers.wheel, "_fire", lambda runs: None)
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
        # Every worker that was ever started, and those that a task has just killed.
        self._lives, self._killed = [], []
        self._workers = []
        # What workers have beside the random programs.
        self._code = []

    def start(self, code):
        self._code = code
        for index in range(len(self.servers)):
            self._spawn(self._start_server(index))
        for _ in range(self._dice.choice([1, 2, 2, 3])):
            self._start_worker()
        self._spawn(self._replace_killed())

    def connect(self):
        client = Client._over(Network(self.servers, self._weather))
        replace(client._connection, "patience", inf)
        return client

    def strike(self):
        """One fault. Each ends by itself, within a few leases."""
        faults = [
            self._crash_server,
            self._restart_server,
            self._cut_server_off,
            self._pause_server,
            self._crash_database,
            self._fail_statements,
            self._lock_run,
            self._lock_run,
            self._reject_run,
            self._crash_worker,
            self._restart_worker,
            self._cut_worker_off,
            self._pause_worker,
            self._deploy_wrong_code,
        ]
        fault, seconds = self._dice.choice(faults), self._dice.choice([0.1, 1, 3, 9])
        self._weather.note(fault.__name__.strip("_").replace("_", " "), seconds)
        self._spawn(fault(seconds))

    def later(self, work):
        """Do something that the seed's end does not wait for."""
        self._spawn(work)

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

    # The database

    async def _fail_statements(self, seconds):
        await self._cast(Spell(self._dice.choice(PASSING), self._dice.choice([0.3, 1])), seconds)

    async def _lock_run(self, seconds):
        cause = self._dice.choice([Cause.CONTENTION, Cause.UNKNOWN])
        if run := self._open_run():
            await self._cast(Spell(cause, run=run, reads=self._dice.random() < 0.5), seconds)

    async def _reject_run(self, seconds):
        if run := self._open_run():
            await self._cast(Spell(Cause.DATA, run=run, reads=False), seconds)

    def _open_run(self):
        """Parents are chosen more often, since their children's messages are then held up."""
        runs = {key: row for key, row in self._store.runs.tables.runs.items() if not row.closed_at}
        parents = [row.parent for row in runs.values() if row.parent in runs]
        return self._dice.choice([*runs, *parents * 3] or [None])

    async def _cast(self, spell, seconds):
        self._weather.spells.append(spell)
        await asyncio.sleep(seconds)
        self._weather.spells.remove(spell)

    # Workers

    def deploy(self, old, new):
        """Replace some of the code, and every worker with one that has it."""
        self._code = [*(each for each in self._code if each not in old), *new]
        for _ in range(len(self._workers)):
            self._stop_worker(0, crash=False)
            self._start_worker()

    def add_worker(self, code):
        """Start a worker that has only this code, and that no fault picks."""
        self._start_worker(only=code)

    def kill(self, process):
        """End a worker from within its own code, and return its id. Another replaces it."""
        for task, network, life in self._lives:
            if life.process is process and not life.crashed:
                network.cut_until, life.crashed = inf, True
                self._weather.note("worker killed by its task")
                self._killed.append((task, network, life))
                return life.id
        return None

    async def _replace_killed(self):
        while True:
            await asyncio.sleep(0.5)
            while self._killed:
                entry = self._killed.pop()
                entry[0].cancel()
                if entry in self._workers:
                    self._workers.remove(entry)
                    self._start_worker()

    def _start_worker(self, *, fit=True, only=None):
        dice, client = self._dice, self.connect()
        worker = Worker(
            client,
            *(only or (programs, *self._code)),
            concurrency=dice.choice([4, 500, 500]),
            cache_size=dice.choice([0, 2, 1000, 1000]),
            grace=dice.choice([0, 1]),
            verify=dice.random() < 0.2,
        )
        if not fit:
            wrong = worker._registry.workflows["program"] = copy.copy(programs.program)
            replace(wrong, "fn", _refuse)
        life = programs.Life()

        async def serve():
            programs.current_life.set(life)
            await worker.run()

        entry = life.process.context.run(self._spawn, serve()), client._connection.transport, life
        self._lives.append(entry)
        if fit and not only:
            self._workers.append(entry)
        return entry

    def _stop_worker(self, index, *, crash):
        task, network, life = self._workers.pop(index)
        if crash:
            network.cut_until, life.crashed = inf, True
        life.drained = not crash
        task.cancel()

    async def _crash_worker(self, seconds, crash=True):
        if self._workers:
            self._stop_worker(self._dice.randrange(len(self._workers)), crash=crash)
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
