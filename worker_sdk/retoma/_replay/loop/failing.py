"""Finds out when the failure that ends a run began, so that a retry knows what came after it.

Each exception is dated with the number of steps at the time when it was first seen: as a step's
error, as the end of a task, or as the one being handled when the code starts a step or a task.

Steps that come later need not be a response to it: they may be those of other tasks, which only
went on. `Responses` tells the two apart.
"""

import asyncio
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

SHAPE_BYTES = 4

_DATE = "_retoma_began"


@dataclass(slots=True)
class Branch:
    """Stands for a task, also after its end, and says when it last did anything."""

    parent: "Branch | None"
    function: str
    # How many tasks of the same function its parent had created before it.
    index: int = 0
    acted_at: int = 0
    _created: dict[str, int] | None = None

    @classmethod
    def below(cls, parent: "Branch | None", function: str) -> "Branch":
        if parent is None:
            return cls(None, function)
        created = parent._created = parent._created or {}
        created[function] = created.get(function, -1) + 1
        return cls(parent, function, created[function])

    def is_within(self, other: "Branch") -> bool:
        """Return whether this is the `other` task, or was created by it, however indirectly."""
        branch: Branch | None = self
        while branch is not None and branch is not other:
            branch = branch.parent
        return branch is not None

    def identity(self) -> bytes:
        """Return a digest of the functions that led to it, and then one of their indexes."""
        functions, indexes, branch = [], [], self
        while branch.parent is not None:
            functions.append(branch.function)
            indexes.append(branch.index)
            branch = branch.parent
        if not functions:
            return b""
        shape = blake2b(repr(functions).encode(), digest_size=SHAPE_BYTES)
        return shape.digest() + blake2b(repr(indexes).encode(), digest_size=8).digest()


class Responses:
    """Finds the failed steps in response to which the code has done nothing.

    A response is a step, a task or a wait, begun before the next input, or later by a task that saw
    the error or one that created it. To be safe, all that is done while handling an error counts.
    """

    def __init__(self) -> None:
        self._clock = self._handled_at = 0
        # The failed steps whose errors nobody has asked for.
        self.unraised: set[int] = set()
        self._raised: list[tuple[int, int, Branch | None]] = []
        # The steps whose errors were raised since the last input, and those acted on by then.
        self.recent: list[int] = []
        self._answered: set[int] = set()

    def raised(self, step: int) -> None:
        self.unraised.discard(step)
        self._clock += 1
        self._raised.append((step, self._clock, current_branch()))
        self.recent.append(step)

    def inspected(self, error: BaseException) -> None:
        """Note that the current task has read the error with which another task ended."""
        if current_branch() is not None:
            for each in _chain(error):
                if cause := vars(each).get(_DATE, (0, 0))[1]:
                    self.raised(cause)

    def acted(self, *, is_handling: bool = False) -> None:
        if not self._raised:
            return
        self._clock += 1
        self._answered.update(self.recent)
        self.recent.clear()
        branch = current_branch()
        if is_handling or branch is None or sys.exception() or _is_cancelling():
            self._handled_at = self._clock
        else:
            branch.acted_at = self._clock

    @property
    def count(self) -> int:
        """How many times a step's error has been raised."""
        return len(self._raised)

    def seen_by(self, branch: Branch, since: int) -> list[int]:
        """Return the steps whose errors were raised within a task, after the first `since`."""
        recent = self._raised[since:]
        return sorted({step for step, _, it in recent if it is not None and it.is_within(branch)})

    def unanswered(self) -> list[int]:
        steps = set(self.unraised)
        answered = set(self._answered)
        for step, at, branch in self._raised:
            is_answered = branch is None or self._handled_at > at
            while branch is not None and not is_answered:
                is_answered, branch = branch.acted_at > at, branch.parent
            (answered if is_answered else steps).add(step)
        return sorted(steps - answered)


def current_branch() -> Branch | None:
    loop = asyncio._get_running_loop()
    return getattr(loop and asyncio.current_task(loop), "branch", None)


def _is_cancelling() -> bool:
    return (task := asyncio.current_task()) is not None and task.cancelling() > 0


def date(error: BaseException, steps: int, cause: int = 0) -> None:
    """Note that an exception, perhaps the error of the step `cause`, exists after so many steps."""
    vars(error).setdefault(_DATE, (steps, cause))


def date_handled(steps: int) -> None:
    if (error := sys.exception()) is not None:
        date(error, steps)


def beginning_of(error: BaseException, steps: int) -> dict[str, Any]:
    """Return the fields of a `KIND_FAIL` event that say where this exception began."""
    dates = [found for each in _chain(error) if (found := vars(each).pop(_DATE, None))]
    return {
        "steps_before": min([steps, *(count for count, _ in dates)]),
        "causes": sorted({cause for _, cause in dates if cause}),
    }


def _chain(error: BaseException) -> Iterator[BaseException]:
    unseen, seen = [error], {id(error)}
    for each in unseen:
        yield each
        members = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        for other in (*members, each.__cause__, each.__context__):
            if other is not None and id(other) not in seen:
                seen.add(id(other))
                unseen.append(other)
