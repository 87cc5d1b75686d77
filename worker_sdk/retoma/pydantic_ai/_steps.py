"""An agent's model requests and tool calls, as inline steps."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, Literal, cast

from pydantic_ai.durable_exec import (
    BoundDurableOperation,
    DurableOperation,
    DurableOperationId,
    JournalCallableOperationBackend,
    ModelRequestId,
    ModelRequestParams,
    RoleBasedOperationConfig,
)
from pydantic_ai.exceptions import UserError
from pydantic_ai.toolsets import ToolsetTool

from retoma import ActivityError, activity_info, remaining, step
from retoma._activities import AttemptSettings
from retoma.pydantic_ai._failures import for_step, model_error_in

# A tool's own settings are under this key of its metadata.
METADATA_KEY = "retoma"

in_model_step: ContextVar[bool] = ContextVar("retoma_in_model_step", default=False)
# The step has a deadline or a timeout of its own, rather than only the default timeout.
_bounded: ContextVar[bool] = ContextVar("retoma_bounded", default=False)


class StepBackend(JournalCallableOperationBackend[AttemptSettings]):
    def __init__(
        self, agent: str, model_id: str | None, model: AttemptSettings, tool: AttemptSettings
    ) -> None:
        self._agent = agent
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
        if isinstance(operation.operation_id, ModelRequestId):
            request = operation.handler
            operation = replace(operation, handler=lambda params: request(_in_time(params)))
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
        is_request = isinstance(operation_id, ModelRequestId)
        bounded = "timeout" in config or remaining() is not None

        async def attempt() -> object:
            in_model_step.set(is_request)
            _bounded.set(bounded)
            try:
                return await body()
            except Exception as error:
                if (raised := for_step(error)) is error:
                    raise
                raise raised from error

        # These names are in histories. They leave the model out, so changing it blocks no run.
        if is_request:
            name = f"{self._agent}.model"
        elif tool := name.partition(".call_tool:")[2]:
            name = f"{self._agent}.tool.{tool}"
        try:
            return await step(name, attempt, result=Any, **config)
        except ActivityError as failure:
            if is_request and (error := model_error_in(failure)) is not None:
                raise error from failure
            raise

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


def _in_time(params: ModelRequestParams) -> ModelRequestParams:
    """Give the provider's client no longer than the step has left."""
    left, asked = remaining(), (params.model_settings or {}).get("timeout")
    if left is None or not _bounded.get() or not isinstance(asked, int | float | None):
        return params
    timeout = max(0.001, left if asked is None else min(asked, left))
    return replace(params, model_settings={**(params.model_settings or {}), "timeout": timeout})
