"""Raises an exception on every line of some frames, which no `except` in them can outlast."""

import sys
import threading
from contextlib import suppress
from types import CodeType, FrameType
from typing import Any


class Interrupted(BaseException):
    """The watchdog raises this inside workflow code that is over a limit."""


if sys.version_info >= (3, 12):
    _UNRESERVED_TOOL_IDS = (4, 3)
    _wired: set[FrameType] = set()
    _wiring = threading.RLock()

    def _on_line(code: CodeType, line: int) -> None:
        if sys._getframe(1) in _wired:
            raise Interrupted

    def _tool_id() -> int | None:
        for tool in _UNRESERVED_TOOL_IDS:
            if sys.monitoring.get_tool(tool) is None:
                sys.monitoring.use_tool_id(tool, "retoma")
                sys.monitoring.register_callback(tool, sys.monitoring.events.LINE, _on_line)
            if sys.monitoring.get_tool(tool) == "retoma":
                return tool
        return None

    class Tripwires:
        """Holds one thread's tripwires. Only that thread may lay and lift them."""

        def __init__(self) -> None:
            self._frames: set[FrameType] = set()

        def lay(self, frame: FrameType) -> None:
            with _wiring:
                if (tool := _tool_id()) is not None:
                    self._frames.add(frame)
                    _wired.add(frame)
                    sys.monitoring.set_local_events(tool, frame.f_code, sys.monitoring.events.LINE)

        def lift(self) -> None:
            with _wiring:
                if self._frames and (tool := _tool_id()) is not None:
                    _wired.difference_update(self._frames)
                    for code in {f.f_code for f in self._frames} - {f.f_code for f in _wired}:
                        sys.monitoring.set_local_events(tool, code, 0)
                    self._frames.clear()
            # On Python 3.14, a second interruption can leave `lay` with the lock still held.
            with suppress(RuntimeError):
                while True:
                    _wiring.release()

else:

    class Tripwires:
        """Holds one thread's tripwires. Only that thread may lay and lift them."""

        def __init__(self) -> None:
            self.frames: set[FrameType] = set()
            self._displaced_tracer: Any = None

        def lay(self, frame: FrameType) -> None:
            if not self.frames:
                self._displaced_tracer = sys.gettrace()
            self.frames.add(frame)
            if not isinstance(frame.f_trace, _Tracer):
                frame.f_trace = _Tracer(self, frame)
            sys.settrace(_trace_no_new_frames)

        def lift(self) -> None:
            if frames := self.frames:
                self.frames = set()
                for frame in frames:
                    frame.f_trace = None
                sys.settrace(self._displaced_tracer)

    class _Tracer:
        """Raises `Interrupted` on each line of a frame on Python 3.11, and reinstalls itself."""

        def __init__(self, tripwires: Tripwires, frame: FrameType) -> None:
            self._tripwires = tripwires
            self._frame = frame

        def __call__(self, frame: FrameType, event: str, arg: object) -> Any:
            if event != "line":
                return self
            del self  # or the traceback would keep it alive
            raise Interrupted

        def __del__(self) -> None:
            # When a trace function raises, Python turns tracing off and then drops the function.
            if self._frame in self._tripwires.frames:
                self._tripwires.lay(self._frame)

    def _trace_no_new_frames(frame: FrameType, event: str, arg: object) -> None:
        return None
