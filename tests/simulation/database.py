"""One server's unreliable connection to the store that all share."""

import asyncio
from contextlib import suppress
from contextvars import Context, copy_context
from copy import copy
from dataclasses import dataclass
from functools import partial

from retoma._shared.errors import Unavailable
from retoma_server.engine.loader import UNREADABLE
from retoma_server.store.errors import Aborted, Cause, Rejected
from retoma_server.store.rows import rows_of

# In the message of each statement that is failed on purpose, so that the oracle can tell what is
# logged or blocked because of it from what nobody expected.
INJECTED = "an injected database error"
PASSING = (Cause.CONTENTION, Cause.CONTENTION, Cause.UNKNOWN, Cause.RESOURCES)

# How long a statement waits for a lock before it gives up.
_LOCK_TIMEOUT = 0.1


def is_injected(message):
    """A read that fails for any other reason is logged with that reason, which fails the seed."""
    return INJECTED in message or UNREADABLE in message


def failure(cause):
    return Rejected(INJECTED) if cause == Cause.DATA else Aborted(INJECTED, cause)


@dataclass
class Spell:
    """A time in which a share of the statements fail, or only those that touch one run."""

    cause: Cause
    share: float = 1.0
    run: bytes | None = None
    reads: bool = True

    def hits(self, name, subject):
        """`subject` is the first argument of the store's method, or the rows of a commit."""
        if name == "runs.commit" and self.cause == Cause.DATA:
            return any(row[0] == self.run for row in subject.items)
        if name == "runs.commit":
            return self.run is None or any(row[0] == self.run for row in subject.old)
        if self.run is None or not self.reads:
            return self.reads
        return subject == self.run or (name == "runs.load" and self.run in subject)


class Link:
    """Every method of the store goes through `_call`, so a new one meets the same faults."""

    def __init__(self, store, weather, *, deaf):
        self.cut_until = 0.0
        self._store = store
        self._weather = weather
        self._deaf = deaf
        self._loop = asyncio.get_running_loop()
        self._on_hint = None

    def __getattr__(self, name):
        part = _Part(name, getattr(self._store, name), self._call)
        if name == "runs":
            part.commit = self._commit
        setattr(self, name, part)
        return part

    @property
    def _cut(self):
        return self._loop.time() < self.cut_until

    async def notify(self, hint):
        await self._call("notify", self._store.notify, hint)

    async def listen(self, on_hint):
        self._on_hint, self._context = on_hint, copy_context()
        return not self._deaf and await self._store.listen(self._hear)

    def _hear(self, hint):
        if not self._cut and not self._weather.strikes("lost hint"):
            delay = self._weather.delay("late hint", 2)
            self._loop.call_later(delay, self._on_hint, hint, context=self._context)

    async def _commit(self, runs, version):
        async def write(rows):
            if len(runs) > 1 and self._weather.strikes("deadlock"):
                raise failure(Cause.CONTENTION)
            return self._store.runs.tables.commit(rows, self._store.clock.now())

        return await self._call("runs.commit", write, rows_of(runs, version))

    async def _call(self, name, method, *args, **options):
        weather = self._weather
        pause, answer_is_slow = weather.delay("slow statement", 0.5), weather.dice.random() < 0.5
        if not answer_is_slow or self._cut:
            await asyncio.sleep(pause)
        if self._cut:
            raise Unavailable("the database cannot be reached")
        if weather.calm and not weather.spells:
            result = await method(*args, **options)
        else:
            await self._maybe_fail(name, args[0] if args else None)
            result = await self._maybe_lose(name, method, args, options)
        if answer_is_slow:
            await asyncio.sleep(pause)
        return result

    async def _maybe_fail(self, name, subject):
        """Fail a statement so that it certainly has no effect."""
        weather, dice = self._weather, self._weather.dice
        for spell in weather.spells:
            if spell.hits(name, subject) and dice.random() < spell.share:
                weather.counts["statement failed in a spell"] += 1
                await asyncio.sleep(_LOCK_TIMEOUT)
                raise failure(spell.cause)
        # Rarer than the rest, since each one puts off reaping for a whole lease.
        if dice.random() < 0.2:
            if weather.strikes("failed statement"):
                raise Unavailable("the database cannot be reached")
            if weather.strikes("aborted statement"):
                raise failure(dice.choice(PASSING))
            if dice.random() < 0.3 and weather.strikes("rejected statement"):
                raise failure(Cause.DATA)

    async def _maybe_lose(self, name, method, args, options):
        """Lose the connection while a statement is carried out, or before it is."""
        weather = self._weather
        boost = _BOOSTS.get(name, 1)
        if weather.strikes("write that lands after its failure", boost):
            late = partial(method, *map(copy, args), **options)
            self._loop.call_later(weather.dice.random(), _land, late, context=Context())
            raise Unavailable("the connection was lost")
        result = await method(*args, **options)
        if weather.strikes("write whose answer is lost", boost):
            weather.counts[f"lost answer of {name}"] += 1
            raise Unavailable("the connection was lost")
        return result


# How much more often than a commit a statement loses its connection. A seed has only a few of some
# writes, and hundreds of scans.
_BOOSTS = {
    **dict.fromkeys(("schedules.delete", "retention.delete", "permits.put_back"), 8),
    **dict.fromkeys(("query_relay.post", "query_relay.answer", "query_relay.forget"), 8),
    **dict.fromkeys(("events.add", "events.fan_out", "schedules.put"), 4),
    "reactions.skip": 12,
    "bulks.advance": 8,
    "reactions.postpone": 4,
    "reactions.soonest": 0.1,
    **dict.fromkeys(("members.join", "members.leave"), 3),
    **dict.fromkeys(("members.heartbeat", "runs.due", "runs.queued", "runs.undelivered"), 0.1),
    **dict.fromkeys(("stats.lanes_in", "permits.take_due", "bulks.take_due"), 0.1),
}


def _land(statement):
    with suppress(StopIteration, Rejected, Aborted):
        statement().send(None)  # the store in memory never waits


class _Part:
    def __init__(self, name, part, call):
        self._name = name
        self._part = part
        self._call = call

    def __getattr__(self, name):
        method = partial(self._call, f"{self._name}.{name}", getattr(self._part, name))
        setattr(self, name, method)
        return method
