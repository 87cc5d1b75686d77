"""Comparing the commands that code issues with those that a history recorded."""

from collections import deque
from collections.abc import Sequence

import structlog

from retoma.v1 import history_pb2 as history
from retoma.v1.history_pb2 import Event, Kind

_log = structlog.get_logger("retoma.workflow")

_REMEDY = (
    "Deploy code that fits this history: put the change behind patched(), or bring the old code "
    "back. The run then goes on by itself."
)
_REMEDY_IF_SAME_CODE = (
    "The same code gave both, so it is not deterministic. Use retoma.now(), random() and uuid4(), "
    "and move I/O and reads of shared state into an activity."
)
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
    pass


def command_text(kind: "Kind.ValueType", name: str) -> str:
    if kind == history.KIND_TIMER and name:
        return f"a timer ({name})"
    return f"{_NOUNS.get(kind, 'an unknown command')} {name}".rstrip()


class Script:
    """What one recorded turn expects of the code. With `strict`, inputs must be the same too."""

    __slots__ = ("_events", "expected", "strict", "warned", "withdrawn")

    def __init__(self, events: Sequence[Event], strict: bool, warned: set[str]) -> None:
        self._events = events
        self.strict = strict
        self.warned = warned
        self.expected: deque[Event] = deque()
        self.withdrawn: list[int] = []

    def match(
        self, step: int, kind: "Kind.ValueType", name: str, digest: bytes, seconds: float | None
    ) -> Event:
        if not self.expected:
            raise self.mismatch(step, "no command", command_text(kind, name))
        recorded = self.expected.popleft()
        if recorded.kind != kind or recorded.name != name:
            raise self.mismatch(
                step, command_text(recorded.kind, recorded.name), command_text(kind, name)
            )
        if recorded.digest != digest:
            self._input_differs(step, recorded, digest)
        elif self.strict and seconds is not None and seconds != recorded.seconds:
            what = command_text(kind, name)
            raise self.mismatch(step, f"{what} of {recorded.seconds}s", f"one of {seconds}s")
        return recorded

    def mismatch(self, step: int, recorded: str, issued: str) -> Mismatch:
        return Mismatch(
            f"At step {step} the history has {recorded}, but the code issued {issued}.",
            _REMEDY_IF_SAME_CODE if self.strict else _REMEDY,
        )

    def _input_differs(self, step: int, recorded: Event, digest: bytes) -> None:
        what = command_text(recorded.kind, recorded.name)
        if self.strict:
            raise self.mismatch(step, what, "the same with another value")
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
