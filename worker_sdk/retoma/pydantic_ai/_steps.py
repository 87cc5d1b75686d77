"""Runs an agent's model requests and tool calls as inline steps."""

import copy
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any, Literal, cast

from pydantic_ai.durable_exec import (
    BoundDurableOperation,
    DurableOperation,
    DurableOperationId,
    JournalCallableOperationBackend,
    ModelCancelSuspendedResponseId,
    ModelCompactMessagesId,
    ModelCompactMessagesParams,
    ModelCountTokensId,
    ModelRequestId,
    RoleBasedOperationConfig,
)
from pydantic_ai.exceptions import ModelAPIError, ModelTimeoutError, UserError
from pydantic_ai.toolsets import ToolsetTool

from retoma import ActivityError, activity_info, remaining, step
from retoma._authoring.integration import (
    AttemptSettings,
    WorkflowFault,
    about,
    require_instance,
    seconds,
)
from retoma.pydantic_ai._chains import Answers, Chain, MovedOn, next_step
from retoma.pydantic_ai._failures import error_in, for_step, summarized_error_in
from retoma.pydantic_ai._providers import FALLBACK_PREFIX, opened_by_0_1_0
from retoma.pydantic_ai._requests import ModelAttempt, model_attempt, sending, settings_for

# A tool's own settings are under this key of its metadata.
METADATA_KEY = "retoma"

_OfModel = (
    ModelRequestId | ModelCountTokensId | ModelCompactMessagesId | ModelCancelSuspendedResponseId
)
# A model of a chain is held to the timeout inside its step, which needs a moment more to say so.
_TIME_TO_REPORT = 2.0

# The agent whose code is running has `RetryOnModelErrors`.
agent_retries: ContextVar[bool] = ContextVar("retoma_agent_retries", default=False)


class _Prompt:
    """Brings a request's messages to `execute`, in place of a cache key, which steps do not use."""

    def project(self, params: Any) -> tuple[object, ...]:
        return (list(getattr(getattr(params, "request_context", params), "messages", ())),)


class StepBackend(JournalCallableOperationBackend[AttemptSettings]):
    """Runs each of Pydantic AI's durable operations as a step, and raises its error as it was."""

    def __init__(
        self,
        agent: str,
        model_id: str | None,
        stream: str | None,
        model: AttemptSettings,
        tool: AttemptSettings,
    ) -> None:
        self._agent = agent
        self._stream = stream
        self._tool_settings = tool
        config = RoleBasedOperationConfig[AttemptSettings](
            model=model, event={}, capability={}, tool=tool, resolve_tool=self._settings_of
        )
        super().__init__(agent_name=agent, default_model_id=model_id, config=config)

    def execution_attempt(self) -> int:
        return activity_info().attempt

    def bind(
        self, operation: DurableOperation[Any, Any, Any]
    ) -> BoundDurableOperation[Any, Any, Any]:
        # Alone among a model's operations, this one does not go through `get_wrapper_model`.
        if isinstance(operation.operation_id, ModelCompactMessagesId):
            operation = replace(operation, handler=partial(_compact, operation.handler))
        if isinstance(operation.operation_id, _OfModel):
            operation = replace(operation, cache_identity=_Prompt())
        return super().bind(operation)

    async def execute(
        self,
        *,
        operation_id: DurableOperationId,
        name: str,
        body: Callable[[], Awaitable[object]],
        cache_key: tuple[object, ...],
        config: AttemptSettings,
    ) -> object:
        # These names are in histories. They leave the model out, so changing it blocks no run.
        if isinstance(operation_id, ModelRequestId):
            name = f"{self._agent}.model"
        elif tool := name.partition(".call_tool:")[2]:
            name = f"{self._agent}.tool.{tool}"
        if isinstance(operation_id, _OfModel):
            if "limits" in config:
                config = {**config, "limits": about(config["limits"], cache_key[0])}
            return await self._model_step(operation_id, name, body, config)

        async def attempt() -> object:
            model_attempt.set(None)
            try:
                return await body()
            except Exception as error:
                raised = for_step(error, config.get("retry"), of_model=False, final=False)
                if raised is error:
                    raise
                raise raised from error

        try:
            return await step(name, attempt, result=Any, **config)
        except ActivityError as failure:
            if not opened_by_0_1_0() and (error := _error_in(failure)) is not None:
                raise error from failure
            raise

    async def _model_step(
        self,
        operation: _OfModel,
        name: str,
        body: Callable[[], Awaitable[object]],
        config: AttemptSettings,
    ) -> object:
        """Ask a model. A `FallbackModel` takes one more step each time that it moves on."""
        old, is_request = opened_by_0_1_0(), isinstance(operation, ModelRequestId)
        if old and (operation.model_id or "").startswith(FALLBACK_PREFIX):
            raise UserError(
                f"The model {operation.model_name!r} was not registered with RetomaDurability, "
                "which a run that Retoma 0.1.0 began requires: list it in `models`."
            )
        is_chain = is_request and not old and operation.model_name.startswith("fallback:")
        bounded = config.get("timeout") is not None or remaining() is not None
        left_to_agent = is_request and not old and agent_retries.get() and "retry" not in config
        earlier: Answers = []
        timeout = None
        if is_chain and (asked := config.get("timeout")) is not None:
            timeout = seconds(asked, "timeout")
            config = {**config, "timeout": timeout + _TIME_TO_REPORT}

        async def attempt() -> object:
            chain = Chain(earlier) if is_chain else None
            model_attempt.set(ModelAttempt(self._agent, self._stream, bounded, chain, timeout))
            try:
                return await body()
            except MovedOn as moved:
                raise moved.failure from None
            except Exception as error:
                final = left_to_agent and _agent_can_retry(error)
                raised = for_step(error, config.get("retry"), of_model=not old, final=final)
                if raised is error:
                    raise
                raise raised from error

        while True:
            try:
                return await step(name, attempt, result=Any, **config)
            except ActivityError as failure:
                if (following := next_step(failure, config.get("retry"))) is not None:
                    earlier, config = following[0], {**config, "retry": following[1]}
                    continue
                error: Exception | None
                if old:
                    error = summarized_error_in(failure) if is_request else None
                elif (error := _error_in(failure)) is None and failure.type == "TimeoutError":
                    error = ModelTimeoutError(operation.model_name, failure.message)
                if error is None:
                    raise
                raise error from failure

    def _settings_of(
        self, _: DurableOperationId, tool: object | None, name: str
    ) -> AttemptSettings | Literal[False]:
        metadata = tool.tool_def.metadata if isinstance(tool, ToolsetTool) else None
        own = (metadata or {}).get(METADATA_KEY, {})
        if not isinstance(own, dict):
            raise UserError(
                f"tool {name!r} has {own!r:.60} under {METADATA_KEY!r} in its metadata: give the "
                "step's settings, as in {'timeout': 30}"
            )
        return cast(AttemptSettings, {**self._tool_settings, **own})


def _error_in(failure: ActivityError) -> Exception | None:
    try:
        return error_in(failure)
    except WorkflowFault as fault:
        require_instance("an agent's run").loop.fail(fault)


def _agent_can_retry(error: Exception) -> bool:
    """`RetryOnModelErrors` never retries a stream whose events a handler has begun to hear."""
    heard = hasattr(error, "_pydantic_ai_streamed_before_failing")
    return isinstance(error, ModelAPIError) and not heard


async def _compact(
    handler: Callable[[ModelCompactMessagesParams], Awaitable[object]],
    params: ModelCompactMessagesParams,
) -> object:
    request = copy.copy(params.request_context)
    request.model_settings = settings_for(request.model, request.model_settings, bounded=False)
    async with sending(request.model):
        return await handler(replace(params, request_context=request))
