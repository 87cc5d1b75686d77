"""Builds the text parts and tool parts of an AI SDK message, as the events that make them."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

UiEvent = dict[str, Any]

_WORKFLOW = "workflow"
_OUTPUT = "tool-output-available"
_FIELDS: dict[str, type] = {
    "id": str,
    "name": str,
    "input": object,
    "approval": str,
    "approved": bool,
    "output": object,
    "error": str,
}
# The call may well have had its effect, so this does not say that it failed.
_NO_RESULT = "The reply ended without this call's result."


def is_tool_report(value: Any) -> bool:
    """Return whether an emitted value follows the convention for tool calls."""
    return (
        isinstance(value, dict)
        and "id" in value
        and len(value) > 1
        and ("name" in value or "input" not in value)
        and all(key in _FIELDS and isinstance(it, _FIELDS[key]) for key, it in value.items())
    )


@dataclass(slots=True)
class _Call:
    """Describes a tool call that the message shows."""

    part_id: str
    # The type of the event that gave it a result, once it has one.
    ending: str = ""
    # The token of the approval that it waits for.
    approval: str = ""


class Parts:
    """Tracks which parts of a message are open. The AI SDK throws on an event for any other."""

    def __init__(self) -> None:
        self._numbers = count(1)
        # By source, so that attempts which emit side by side do not mix their words.
        self._texts: dict[str, str] = {}
        # The latest calls by id and source, since attempts side by side may number theirs alike.
        self._calls: dict[str, dict[str, _Call]] = {}
        self._by_part_id: dict[str, _Call] = {}

    def text(self, source: str, text: str) -> Iterator[UiEvent]:
        """Add to the source's text."""
        if source not in self._texts:
            yield from self._end_texts(_WORKFLOW)
            self._texts[source] = f"text-{next(self._numbers)}"
            yield {"type": "text-start", "id": self._texts[source]}
        yield {"type": "text-delta", "id": self._texts[source], "delta": text}

    def tool(self, source: str, report: dict[str, Any]) -> Iterator[UiEvent]:
        """Begin a tool call, or move it on. A report on an unknown call is left out."""
        if "name" in report:
            yield from self._begin(source, report)
        if not (calls := self._calls.get(report["id"])):
            return
        call = calls.get(source) or calls.get(_WORKFLOW) or [*calls.values()][-1]
        # An output replaces an error: a payment may go through after its caller has given up.
        if call.ending == _OUTPUT or (call.ending and "output" not in report):
            return
        if "approval" in report:
            call.approval = report["approval"]
            yield _about(call, "tool-approval-request", approvalId=call.approval)
        approved = report.get("approved", True if "output" in report else None)
        if call.approval and approved is not None:
            answer = {"approvalId": call.approval, "approved": approved}
            yield {"type": "tool-approval-response", **answer}
            call.approval = ""
        if "output" in report:
            yield _end(call, _OUTPUT, output=_parsable(report["output"]))
        elif "error" in report:
            yield _end(call, "tool-output-error", errorText=report["error"])
        elif approved is False:
            yield _end(call, "tool-output-denied")

    def close(self) -> Iterator[UiEvent]:
        """End every open part, so that nothing seems to go on after the reply."""
        yield from self._end_texts(*self._texts)
        for call in self._by_part_id.values():
            if not call.ending:
                yield _end(call, "tool-output-error", errorText=_NO_RESULT)

    def _begin(self, source: str, report: dict[str, Any]) -> Iterator[UiEvent]:
        calls = self._calls.setdefault(call_id := report["id"], {})
        if source not in calls or calls[source].ending:
            yield from self._end_texts(source, _WORKFLOW)
            part_id = call_id
            while part_id in self._by_part_id:  # some models number each response's calls afresh
                part_id = f"{call_id}-{next(self._numbers)}"
            calls[source] = self._by_part_id[part_id] = _Call(part_id)
        yield _about(
            calls[source],
            "tool-input-available",
            toolName=report["name"],
            input=_parsable(report.get("input", {})),
            # Otherwise the browser would take the call for one that it has to make.
            providerExecuted=True,
        )

    def _end_texts(self, *sources: str) -> Iterator[UiEvent]:
        for source in sources:
            if part_id := self._texts.pop(source, None):
                yield {"type": "text-end", "id": part_id}


def _about(call: _Call, kind: str, **fields: Any) -> UiEvent:
    return {"type": kind, "toolCallId": call.part_id, **fields}


def _end(call: _Call, kind: str, **fields: Any) -> UiEvent:
    call.ending = kind
    return _about(call, kind, **fields)


def _parsable(value: Any) -> Any:
    """Return the value so that a browser reads it right.

    It becomes JSON text if it has keys for which the AI SDK drops the stream.
    """
    text = json.dumps(value)
    is_refused = '"__proto__":' in text or ('"constructor":' in text and '"prototype":' in text)
    return text if is_refused else json.loads(text, parse_int=_unrounded)


def _unrounded(digits: str) -> int | str:
    """Keep as text an integer that JavaScript would round, such as a long account number."""
    return number if abs(number := int(digits)) < 2**53 else digits
