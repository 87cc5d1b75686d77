"""How often things go wrong in one seed."""

import asyncio
from collections import Counter


class Weather:
    def __init__(self, dice):
        self.dice = dice
        # With no fault at all, nothing may wait for a periodic scan to find it.
        self.calm = self.fair = (draw := dice.random()) < 0.1
        self.deaf = draw < 0.01
        # What has happened, by kind.
        self.counts = Counter()
        # The database's spells of errors that are going on.
        self.spells = []
        # On the loop's clock: when the last fault so far has ended, or will.
        self.troubled_until = 0.0
        self.latency = dice.choice([0.001, 0.005, 0.03])
        self._rates = {}

    def strikes(self, fault, boost=1):
        """Each seed has its own mix, and lacks some kinds, so that the others get further."""
        if self.calm:
            return False
        if fault not in self._rates:
            self._rates[fault] = self.dice.choice([0, 0, 0.01, 0.03, 0.1])
        if self.dice.random() >= self._rates[fault] * boost:
            return False
        self.note(fault)
        return True

    def delay(self, fault, longest):
        if not self.strikes(fault):
            return self.dice.random() * self.latency
        self.trouble(seconds := self.dice.random() * longest)
        return seconds

    def note(self, fault, seconds=0):
        self.counts[fault] += 1
        self.trouble(seconds)

    def trouble(self, seconds):
        self.troubled_until = max(self.troubled_until, asyncio.get_running_loop().time() + seconds)
