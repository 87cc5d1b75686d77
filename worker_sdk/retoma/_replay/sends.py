"""Tells a run's equal signals or cancels apart, so that a retry knows them at any step."""

import heapq
import json
from collections import Counter, defaultdict
from contextlib import suppress

from retoma._replay.digests import digest_of
from retoma._shared.protocol import SENDS, sent_message
from retoma.v1.history_pb2 import Event, Fork


class _Occurrences:
    """Holds the occurrences of one signal or cancel, and finds the lowest that no step has."""

    def __init__(self) -> None:
        # A refused try and the one that followed it have the same, and a retry may reuse both.
        self.holders = Counter[int]()
        self._free = [0]
        self._highest = 0

    def lowest(self) -> int:
        while self.holders[self._free[0]]:
            if heapq.heappop(self._free) == self._highest:
                self._highest += 1
                heapq.heappush(self._free, self._highest)
        return self._free[0]

    def release(self, occurrence: int) -> None:
        self.holders[occurrence] -= 1
        if occurrence < self._highest:
            heapq.heappush(self._free, occurrence)


class Sends:
    """Gives each signal and cancel its occurrence. One that is refused gives it back."""

    def __init__(self, fork: Fork) -> None:
        self._equal: dict[tuple[str, str, bytes], _Occurrences] = defaultdict(_Occurrences)
        self._held: dict[int, tuple[_Occurrences, int]] = {}
        self._arrivals = {
            (sent_message(it), it.occurrence): it.arrived_at for it in fork.spare_signals
        }
        for command in fork.reused:
            if command.kind in SENDS:
                self.keep(command.step, command)

    def keep(self, step: int, command: Event) -> None:
        """Hold the occurrence that a recorded or reused command has."""
        occurrences = self._equal[sent_message(command)]
        if self._held.get(step) != (held := (occurrences, command.occurrence)):
            self._held[step] = held
            occurrences.holders[command.occurrence] += 1

    def take(self, command: Event, value: bytes) -> None:
        """Give a new command the lowest free occurrence, and a digest that ignores key order."""
        if b"{" in value:
            with suppress(ValueError, RecursionError):
                text = json.dumps(json.loads(value), sort_keys=True)
                command.call_digest = digest_of(text.encode())
        command.occurrence = self._equal[message := sent_message(command)].lowest()
        command.arrived_at = self._arrivals.get((message, command.occurrence), 0)
        self.keep(command.step, command)

    def note_refused(self, step: int) -> None:
        occurrences, occurrence = self._held.pop(step)
        occurrences.release(occurrence)
