"""Writes a reply in the AI SDK's UI message stream format, for the HTTP API and for `Reply`.

That format can withdraw only the whole of the current step, while any attempt may fail, however
much has been emitted since. So a message is one step, and after a reset the rest is sent again.
"""

import json
import logging
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

from retoma._payloads import wire
from retoma._payloads.ui_parts import Parts, UiEvent, is_tool_report
from retoma._shared.enums import reply_status_of
from retoma._shared.errors import NotFound, RetomaError
from retoma.v1 import history_pb2 as history
from retoma.v1.run_service_pb2 import ReplyDescription, ReplyPage

log = logging.getLogger("retoma")

TEXT_STREAM, TOOLS_STREAM = "default", "tools"
# Proxies cut a response that is silent for long.
KEEP_ALIVE_SECONDS, KEEP_ALIVE = 15.0, ":\n\n"

_DONE = "data: [DONE]\n\n"
_STOPPED = (history.REPLY_STATUS_CANCELLED, history.REPLY_STATUS_INTERRUPTED)
# A failure's own message is for the developer, and may hold anything.
_FAILED = "The reply failed."
_LOST, _MISSING = "The connection was lost. The reply may go on.", "There is no such reply."
_ERRORS = {
    history.REPLY_STATUS_REFUSED: "The message was refused.",
    history.REPLY_STATUS_TIMED_OUT: "The reply ran out of time.",
    history.REPLY_STATUS_RUN_ENDED: "The conversation ended before the reply did.",
}


class _Emitted(NamedTuple):
    """Holds a piece of text or a report on a tool call, with the attempt that it came from."""

    source: str
    value: str | dict[str, Any]


class UiStream:
    """Turns the pages of one reply, from its first, into server-sent events."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._standing: list[_Emitted] = []
        self._parts = Parts()

    def start(self) -> str:
        """Return the events that open the message."""
        # The key is usually the id of the user's message, which a reply with that id would replace.
        start = {"type": "start", "messageId": f"reply-{self._key}"}
        return _written([start, {"type": "start-step"}])

    def events_of(self, page: ReplyPage) -> str:
        """Return the events for a page, which may be none."""
        events = list(self._changes(page.chunks))
        if not page.HasField("outcome"):
            return _written(events)
        return _written([*events, *self._ending(page.outcome)]) + _DONE

    def cut_off(self, cause: Exception) -> str:
        """Return the end of a stream that cannot go on, which must not pass for a whole reply."""
        text = _MISSING if isinstance(cause, NotFound) else _LOST
        return _written([{"type": "error", "errorText": text}]) + _DONE

    def _changes(self, chunks: Iterable[history.Chunk]) -> Iterator[UiEvent]:
        fresh: list[_Emitted] = []
        shown = len(self._standing)
        for chunk in chunks:
            if chunk.stream not in (TEXT_STREAM, TOOLS_STREAM):
                continue
            if chunk.reset:
                # An attempt that fails has a reset in each of its streams.
                self._standing = [it for it in self._standing if it.source != chunk.source]
                fresh = [it for it in fresh if it.source != chunk.source]
            elif value := self._value_of(chunk):
                fresh.append(_Emitted(chunk.source, value))
        is_withdrawn = len(self._standing) < shown
        self._standing += (fresh := list(_joined(fresh)))
        if is_withdrawn:
            self._parts = Parts()
            yield {"type": "reset-step"}
        for source, value in _joined(self._standing) if is_withdrawn else fresh:
            if isinstance(value, str):
                yield from self._parts.text(source, value)
            else:
                yield from self._parts.tool(source, value)

    def _value_of(self, chunk: history.Chunk) -> str | dict[str, Any] | None:
        if chunk.stream == TEXT_STREAM:
            return _text_in(chunk.value)
        if is_tool_report(value := _decoded(chunk.value)):
            return dict(value)
        log.warning(
            "Reply %r does not show chunk %d of its stream %r: emit a dict with an `id`, and one "
            "of `name` with `input`, `approval`, `approved`, `output` and `error`",
            *(self._key, chunk.offset, TOOLS_STREAM),
        )
        return None

    def _ending(self, outcome: ReplyDescription) -> Iterator[UiEvent]:
        is_whole = outcome.status == history.REPLY_STATUS_COMPLETED
        has_text = any(isinstance(it.value, str) for it in self._standing)
        if is_whole and not has_text and (text := _text_in(outcome.result)):
            yield from self._parts.text("result", text)
        yield from self._parts.close()
        yield {"type": "finish-step"}
        status = reply_status_of(outcome.status)
        yield {"type": "message-metadata", "messageMetadata": {"status": status}}
        if is_whole:
            yield {"type": "finish", "finishReason": "stop"}
        elif outcome.status in _STOPPED:
            yield {"type": "abort"}
        else:
            yield {"type": "error", "errorText": _ERRORS.get(outcome.status, _FAILED)}


def _joined(emitted: Iterable[_Emitted]) -> Iterator[_Emitted]:
    """Join each row of texts from one source, so that a reader who catches up gets few events."""
    for (source, is_text), row in groupby(emitted, lambda it: (it.source, type(it.value) is str)):
        if is_text:
            yield _Emitted(source, "".join(str(it.value) for it in row))
        else:
            yield from row


def _text_in(payload: history.Payload) -> str | None:
    return value if isinstance(value := _decoded(payload), str) else None


def _decoded(payload: history.Payload) -> Any:
    """Return a payload as JSON values that a browser can parse, or None if it is not JSON."""
    try:
        return json.loads(wire.body_of(payload), parse_constant=str)
    except (ValueError, RecursionError, RetomaError):
        return None


def _written(events: Iterable[UiEvent]) -> str:
    return "".join(f"data: {json.dumps(event, separators=(',', ':'))}\n\n" for event in events)
