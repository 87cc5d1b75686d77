"""Detects calls of one function that have changed places, however many turns lie between them.

A step keeps its recorded result when new code gives it another input. That is harmless if the input
was edited. If the same input turns up at another step, the call has moved, and its result has not.
"""

from collections.abc import Container

from retoma._replay.script import REMEDY, Issued, Mismatch, command_text

# A command's kind, its name and the digest of its input.
_Input = tuple[int, str, bytes]


class Swaps:
    """Tracks the steps whose inputs differ from those that their results belong to."""

    def __init__(self, reused: Container[int]) -> None:
        self._reused = reused
        self._recorded: dict[_Input, int] = {}
        self._issued: dict[_Input, int] = {}

    def review(self, issued: Issued, recorded: bytes | None) -> None:
        """Raise `Mismatch` if a call has moved. `recorded` is None for a step that is new."""
        step, kind, name, digest, *_ = issued
        earlier = self._recorded.get((kind, name, digest))
        if recorded is not None:
            earlier = earlier or self._issued.get((kind, name, recorded))
            self._recorded.setdefault((kind, name, recorded), step)
            self._issued.setdefault((kind, name, digest), step)
        if earlier is not None:
            raise Mismatch(
                f"A call of {command_text(kind, name)} has moved between steps {earlier} and "
                f"{step}, so their results would be swapped.",
                f"Fork from step {earlier} or earlier." if earlier in self._reused else REMEDY,
            )
