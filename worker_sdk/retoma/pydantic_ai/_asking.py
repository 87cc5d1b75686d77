"""Turns an agent's waits for people into hooks."""

import json
from asyncio import CancelledError
from collections.abc import Awaitable, Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, cast
from uuid import uuid5

from pydantic import BaseModel, JsonValue
from pydantic_ai import DeferredToolRequests, DeferredToolResults, ToolApproved, ToolDenied
from pydantic_ai.durable_exec import ExternalEventError, ExternalEventWaiter
from pydantic_ai.messages import ToolCallPart

from retoma import Signal, run_info, step, uuid4
from retoma._authoring.integration import LONGEST_PROMPT, clip, with_missing
from retoma.pydantic_ai._providers import opened_by_0_1_0
from retoma.pydantic_ai._showing import show, show_call

_NEVER_CUT = 200


class ToolDecision(BaseModel):
    """The answer to a tool call that needs approval. The model is told a denial's comment."""

    approved: bool
    comment: str | None = None


_approval = Signal("approve_tool", ToolDecision)


async def ask_for_approvals(
    agent: str,
    requests: DeferredToolRequests,
    expires: float | None,
    allow: Sequence[str],
    *,
    run_id: str | None,
    shows_tools: bool,
) -> DeferredToolResults:
    """Open a hook for each tool call that needs approval, all at once, and collect the answers."""
    # What each tool will receive, which may differ from what the model wrote.
    calls = {call.tool_call_id: call for call in requests.approvals}
    shown = {id: requests.validated_args.get(id, call.args) for id, call in calls.items()}
    is_recorded = not opened_by_0_1_0()
    if is_recorded:  # a default may be made at run time, or change before the answer comes
        shown = await step(f"{agent}.approval", partial(_as_is, shown), result=Any)
    hooks = {}
    for call in requests.approvals:
        prompt = _prompt(agent, call.tool_name, shown[call.tool_call_id])
        hooks[call.tool_call_id] = _approval.hook(
            _new_token(), prompt=prompt, expires=expires, allow=allow or None
        )
        if shows_tools:
            token = hooks[call.tool_call_id].token
            show_call(run_id, call, shown[call.tool_call_id], approval=token)
    results = DeferredToolResults()
    try:
        for call_id, hook in hooks.items():
            decision = await hook.receive()
            if shows_tools:
                show(run_id, call_id, approved=decision is not None and decision.approved)
            if decision is None:
                results.approvals[call_id] = ToolDenied("Nobody approved this call in time.")
            elif not decision.approved:
                results.approvals[call_id] = ToolDenied(decision.comment or ToolDenied().message)
            elif is_recorded and (full := _completed(calls[call_id], shown[call_id])) is not None:
                results.approvals[call_id] = ToolApproved(override_args=full)
            else:
                results.approvals[call_id] = True
            if hook.sender is not None and hook.sender.name:
                results.answered_by[call_id] = hook.sender.name
    except (Exception, CancelledError):
        for hook in hooks.values():
            hook.close()
        raise
    return results


async def _as_is(value: Any) -> Any:
    return value


def _completed(call: ToolCallPart, shown: Any) -> dict[str, Any] | None:
    """Return the model's arguments with the defaults that were shown, or None if it lacks none."""
    written = call.args_as_dict()
    full: dict[str, Any] = with_missing(written, shown)
    return None if full == written else full


def _prompt(agent: str, tool: str, args: Any) -> str:
    """Write the approver's prompt.

    Long texts and lists are cut first, so that they cannot push an amount out of sight.
    """
    longest = LONGEST_PROMPT
    while True:
        shown = json.dumps(_shortened(args, longest), ensure_ascii=False)
        prompt = f"Allow {agent} to call {tool}({shown})?"
        if len(prompt) <= LONGEST_PROMPT or longest <= _NEVER_CUT:
            return prompt
        longest = max(_NEVER_CUT, longest * 3 // 4)


def _shortened(value: Any, longest: int) -> Any:
    if isinstance(value, dict):
        return {key: _shortened(each, longest) for key, each in value.items()}
    if isinstance(value, list):
        kept: list[Any] = []
        room = longest
        for each in value:
            if room <= 0:
                return [*kept, f"... and {len(value) - len(kept):,} more"]
            kept.append(_shortened(each, longest))
            room -= len(json.dumps(kept[-1], ensure_ascii=False))
        return kept
    return clip(value, longest) if isinstance(value, str) else value


class HookWaiter(ExternalEventWaiter):
    """Waits for an external event on a hook, whose token `client.resume` answers."""

    def __init__(self, agent: str) -> None:
        self._agent = agent

    async def wait(
        self, name: str, *, ask: Callable[[str], Awaitable[JsonValue]], timeout: timedelta | None
    ) -> JsonValue:
        hook = Signal(name, Any).hook(_new_token(), expires=timeout)
        try:
            asking = partial(ask, hook.token)
            answer: Any = await step(f"{self._agent}.ask.{name}", asking, result=Any)
            if answer is None:
                answer = await hook.receive()
        except (Exception, CancelledError):
            hook.close()
            raise
        hook.close()
        if answer is None:
            raise ExternalEventError(f"No answer arrived within {timeout}.")
        return cast(JsonValue, answer)


def _new_token() -> str:
    # A fork draws the same random values as its source, whose hook may still be open.
    return f"tool-{uuid5(uuid4(), run_info().id).hex}"
