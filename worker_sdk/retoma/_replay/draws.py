"""Defines a run's random generator, which tracks its draws so that replay can compare them."""

import struct
from collections.abc import Callable
from hashlib import blake2b
from random import Random
from typing import Any

# The generator's state, and the digest of what it had given. None stands for an unused one.
Position = tuple[Any, bytes] | None

# For draws that replay would not repeat: those of a query's handler, or of a step's closure.
_UNTRACKED = Random()


class RunRandom(Random):
    """Gives the same values as `Random`, and hashes them in the order that they were drawn."""

    def __new__(cls, *_: object) -> "RunRandom":
        return super().__new__(cls)

    def __init__(self, seed: bytes, is_in_turn: Callable[[], bool]) -> None:
        self._seed = seed
        self._is_in_turn = is_in_turn
        self.return_to(None)

    def __reduce__(self) -> Any:
        return Random, (), self.getstate()

    def random(self) -> float:
        if not self._is_in_turn():
            return _UNTRACKED.random()
        self._note(struct.pack("<d", value := super().random()))
        return value

    def getrandbits(self, k: int, /) -> int:
        if not self._is_in_turn():
            return _UNTRACKED.getrandbits(k)
        self._note(b"%x/%x," % (value := super().getrandbits(k), k))
        return value

    def position(self) -> Position:
        return self.getstate(), self.digest

    def return_to(self, position: Position) -> None:
        """Undo all draws since `position`."""
        if position is None:
            self.seed(self._seed)
            # Stands for all that has been drawn. It is empty until something is.
            self.digest = b""
        else:
            self.setstate(position[0])
            self.digest = position[1]

    def _note(self, drawn: bytes) -> None:
        self.digest = blake2b(self.digest + drawn, digest_size=8).digest()
