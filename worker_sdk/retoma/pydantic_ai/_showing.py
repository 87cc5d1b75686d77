"""Emits an agent's tool calls, so that a browser shows them in the reply to an update.

These are the workflow's own chunks. They add nothing to the history, and replay repeats none.
"""

import json
from collections.abc import Awaitable
from typing import Any
from uuid import NAMESPACE_OID, uuid5

from pydantic_ai import ApprovalRequired, CallDeferred, ToolReturn
from pydantic_ai.messages import ToolCallPart
from pydantic_core import to_json

from retoma import emit_sync
from retoma._authoring.integration import TOOLS_STREAM, clip

_LONGEST = 64_000


def show_call(run_id: str | None, call: ToolCallPart, args: Any, **more: Any) -> None:
    """Show that a tool is called with these arguments."""
    show(run_id, call.tool_call_id, name=call.tool_name, input=_as_json(args), **more)


def show(run_id: str | None, call_id: str, **report: Any) -> None:
    """Show what has become of a call in the agent's run with that id."""
    # Some models number their calls, so agents that work side by side give the same ids.
    emit_sync({"id": uuid5(NAMESPACE_OID, f"{run_id} {call_id}").hex, **report}, TOOLS_STREAM)


async def showing_result(run_id: str | None, call: ToolCallPart, running: Awaitable[Any]) -> Any:
    """Wait for a tool and show its result. An error's own text is not for a browser."""
    try:
        result = await running
    except (ApprovalRequired, CallDeferred):
        raise  # the call is not over
    except Exception:
        show(run_id, call.tool_call_id, error="The tool reported an error.")
        raise
    # The rest of a `ToolReturn` is for the model or for the application.
    value = result.return_value if isinstance(result, ToolReturn) else result
    show(run_id, call.tool_call_id, output=_as_json(value))
    return result


def _as_json(value: Any) -> Any:
    """Return plain values of a bounded size, since showing a call must never fail the agent."""
    try:
        text = to_json(value, bytes_mode="base64", inf_nan_mode="strings").decode()
    except ValueError:
        return f"({type(value).__name__})"
    return json.loads(text) if len(text) <= _LONGEST else clip(text, _LONGEST)
