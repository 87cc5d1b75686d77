"""Compares the commands that code issues with those that a history recorded."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import structlog

from retoma._payloads import wire
from retoma._replay.differences import between
from retoma._replay.transcript import document_of
from retoma.v1 import history_pb2 as history
from retoma.v1.history_pb2 import Event, Kind

_log = structlog.get_logger("retoma.workflow")

REMEDY = (
    "Deploy code that fits this history: put the change behind patched(), or bring the old code "
    "back. The run then goes on by itself."
)
_REMEDY_IF_SAME_CODE = (
    "The same code gave both, so it is not deterministic. Use retoma.now(), random() and uuid4(), "
    "and move I/O and reads of shared state into an activity."
)
REMEDY_FOR_DRAWS = (
    "Values that the run has used could change. Put a new draw behind patched(), or bring the "
    "old code back. The run then goes on by itself."
)
REMEDY_FOR_REJECTION = "Bring the old code back until this run has ended."
_NOUNS = {
    history.KIND_ACTIVITY: "activity",
    history.KIND_INLINE: "inline step",
    history.KIND_TIMER: "a timer",
    history.KIND_CHILD: "child workflow",
    history.KIND_HOOK: "a hook for",
    history.KIND_WAIT_EVENT: "a wait for event",
    history.KIND_SEND_SIGNAL: "the sending of signal",
    history.KIND_SEND_CANCEL: "the cancelling of a run",
    history.KIND_COMPLETE: "a return",
    history.KIND_FAIL: "an exception",
    history.KIND_CONTINUE: "continue_as_new",
}


class Mismatch(Exception):
    """The code does not do what its history says. Workers log all but `values`."""

    def __init__(self, problem: str, remedy: str) -> None:
        self.problem = problem
        self.remedy = remedy
        self.values = ""


class Issued(NamedTuple):
    """Describes a command as the code issued it."""

    step: int
    kind: "Kind.ValueType"
    name: str
    digest: bytes
    values: Sequence[bytes]
    seconds: float | None = None


def command_text(kind: "Kind.ValueType", name: str) -> str:
    if kind == history.KIND_TIMER and name:
        return f"a timer ({name})"
    return f"{_NOUNS.get(kind, 'an unknown command')} {name}".rstrip()


class Script:
    """Holds what one recorded turn expects of the code. With `strict`, inputs must match too."""

    __slots__ = ("_events", "expected", "fed", "rejections", "strict", "warned", "withdrawn")

    def __init__(self, events: Sequence[Event], strict: bool, warned: set[str]) -> None:
        self._events = events
        self.strict = strict
        self.warned = warned
        self.expected: deque[Event] = deque()
        self.withdrawn: list[int] = []
        # The input that is being replayed, and the rejections that followed it. Those are listed
        # only for release 0.1.0, which did not record which messages they were of.
        self.fed: Event | None = None
        self.rejections: list[Event] = []

    def match(self, issued: Issued) -> Event:
        step, kind, name, digest, _, seconds = issued
        if not self.expected:
            raise self.mismatch(step, "no command", command_text(kind, name))
        recorded = self.expected.popleft()
        if recorded.kind != kind or recorded.name != name:
            raise self.mismatch(
                step, command_text(recorded.kind, recorded.name), command_text(kind, name)
            )
        if recorded.digest != digest:
            self._input_differs(recorded, issued)
        elif self.strict and seconds is not None and seconds != recorded.seconds:
            what = command_text(kind, name)
            raise self.mismatch(step, f"{what} of {recorded.seconds}s", f"one of {seconds}s")
        return recorded

    def mismatch(self, step: int, recorded: str, issued: str) -> Mismatch:
        return Mismatch(
            f"At step {step} the history has {recorded}, but the code issued {issued}.",
            _REMEDY_IF_SAME_CODE if self.strict else REMEDY,
        )

    def other_draws(self, steps: int) -> Mismatch:
        return Mismatch(
            f"By step {steps} the code has drawn other values from random() and uuid4() than the "
            "history has: more, fewer or in another order.",
            _REMEDY_IF_SAME_CODE if self.strict else REMEDY_FOR_DRAWS,
        )

    def not_rejected(self, name: str) -> Mismatch:
        return Mismatch(
            f"The history has a rejected message {name!r}, which this code does not reject.",
            REMEDY_FOR_REJECTION,
        )

    def take_rejection(self, name: str) -> Event | None:
        """Use up one of the rejections that followed the input, if any has this name."""
        found = next((each for each in self.rejections if each.name == name), None)
        if found is not None:
            self.rejections.remove(found)
        return found

    def _input_differs(self, recorded: Event, issued: Issued) -> None:
        step, digest = issued.step, issued.digest
        what = command_text(recorded.kind, recorded.name)
        if self.strict:
            found = between(wire.text_of(recorded.payload), document_of(issued.kind, issued.values))
            place = f" at {found.place()}" if found is not None else ""
            mismatch = self.mismatch(step, what, f"the same with another value{place}")
            mismatch.values = f"{found.values()}\n" if found is not None else ""
            raise mismatch
        for other in self._events:
            if other.digest == digest and other.name == recorded.name:
                raise self.mismatch(
                    step,
                    what,
                    # Not the inputs themselves: workers log this message.
                    f"it with the input of step {other.step}, so their results would be swapped",
                )
        if recorded.name not in self.warned:
            self.warned.add(recorded.name)
            _log.warning(
                "an input differs from the recorded one; the recorded result is used",
                step=step,
                command=what,
            )
