"""How often things go wrong in one seed."""

from collections import Counter


class Weather:
    def __init__(self, dice):
        self.dice = dice
        # With no fault at all, nothing may wait for a periodic scan to find it.
        self.calm = self.fair = (draw := dice.random()) < 0.1
        self.deaf = draw < 0.01
        # What has happened, by kind.
        self.counts = Counter()
        self._rates = {}
        self._latency = dice.choice([0.001, 0.005, 0.03])

    def strikes(self, fault):
        """Each seed has its own mix, and lacks some kinds, so that the others get further."""
        if fault not in self._rates:
            self._rates[fault] = self.dice.choice([0, 0, 0.01, 0.03, 0.1])
        if self.calm or self.dice.random() >= self._rates[fault]:
            return False
        self.counts[fault] += 1
        return True

    def delay(self, fault, longest):
        return self.dice.random() * (longest if self.strikes(fault) else self._latency)
