"""One server's unreliable connection to the store that all share."""

import asyncio
from contextvars import Context, copy_context
from functools import partial

from retoma._errors import Unavailable
from retoma_server.store.errors import Aborted
from retoma_server.store.rows import rows_of


class Link:
    def __init__(self, store, weather, *, deaf):
        self.cut_until = 0.0
        self._store = store
        self._weather = weather
        self._deaf = deaf
        self._loop = asyncio.get_running_loop()
        self._on_hint = None

    def __getattr__(self, name):
        part = _Part(getattr(self._store, name), self._call)
        if name == "runs":
            part.commit = self._commit
        setattr(self, name, part)
        return part

    @property
    def _cut(self):
        return self._loop.time() < self.cut_until

    async def notify(self, hint):
        await self._call(self._store.notify, hint)

    async def listen(self, on_hint):
        self._on_hint, self._context = on_hint, copy_context()
        return not self._deaf and await self._store.listen(self._hear)

    def _hear(self, hint):
        if not self._cut and not self._weather.strikes("lost hint"):
            delay = self._weather.delay("late hint", 2)
            self._loop.call_later(delay, self._on_hint, hint, context=self._context)

    async def _call(self, method, *args, **options):
        weather = self._weather
        pause, answer_is_slow = weather.delay("slow statement", 0.5), weather.dice.random() < 0.5
        if not answer_is_slow or self._cut:
            await asyncio.sleep(pause)
        # Rarer than the rest, since each one puts off reaping for a whole lease.
        if self._cut or (weather.dice.random() < 0.2 and weather.strikes("failed statement")):
            raise Unavailable("the database cannot be reached")
        result = await method(*args, **options)
        if answer_is_slow:
            await asyncio.sleep(pause)
        return result

    async def _commit(self, runs, version):
        rows, weather = rows_of(runs, version), self._weather

        def write():
            return self._store.runs.tables.commit(rows, self._store.clock.now())

        async def attempt():
            if len(runs) > 1 and weather.strikes("deadlock"):
                raise Aborted("a deadlock")
            if weather.strikes("commit that lands after its failure"):
                self._loop.call_later(weather.dice.random(), write, context=Context())
                raise Unavailable("the connection was lost")
            committed = write()
            if weather.strikes("commit whose answer is lost"):
                raise Unavailable("the connection was lost")
            return committed

        return await self._call(attempt)


class _Part:
    def __init__(self, part, call):
        self._part = part
        self._call = call

    def __getattr__(self, name):
        return partial(self._call, getattr(self._part, name))
