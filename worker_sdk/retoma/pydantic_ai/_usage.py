"""Estimates a model's request before it is sent, and records what it has used."""

import inspect
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import fields, is_dataclass
from typing import Any

from pydantic_ai.exceptions import ModelAPIError, ModelHTTPError, UserError
from pydantic_ai.messages import BinaryContent, FileUrl, ModelMessage, ModelResponse
from pydantic_ai.models import Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.native_tools import AdvisorTool
from pydantic_ai.settings import ModelSettings
from pydantic_ai.usage import RequestUsage

from retoma import BudgetExceeded, Usage
from retoma._agents.tiers import in_tier, tier_in
from retoma._authoring.integration import ModelCall, estimate_of
from retoma.models._counts import (
    IMAGE_BYTES,
    Count,
    guess,
    model_name,
    provider_at,
    record,
    size_of,
    size_of_file,
)
from retoma.models._errors import cost_nothing, status_is_free
from retoma.models._replies import anthropic_units
from retoma.pydantic_ai._refusals import note, raise_if_refused

# The fields of a message's part that a provider is sent.
_SENT = ("content", "args", "tool_name", "tool_call_id")
# Counts that `RequestUsage` has beside genai-prices' units.
_NOT_UNITS = ("details", "cost", "unmeasured_requests")


def estimate_for(
    model: Model | str,
    messages: Sequence[ModelMessage],
    settings: ModelSettings | None,
    parameters: ModelRequestParameters,
) -> Usage:
    """Estimate a request. That of a `FallbackModel` is the highest of its models'."""
    size = _size_of_request(messages, parameters)
    if isinstance(model, str):
        return _estimate(_name(model), "", size, {**(settings or {})})
    estimates = []
    for each in _senders(model):
        merged = {**(each.settings or {}), **(settings or {})}
        estimates.append(_estimate(_name(each.model_name), _provider(each), size, merged))
    return max(estimates, key=lambda it: (it.usd, it.tokens))


def _estimate(model: str, provider: str, size: int, settings: dict[str, Any]) -> Usage:
    body = settings.get("extra_body")
    tier = tier_in(settings) | tier_in(body if isinstance(body, dict) else {})
    usual = estimate_of(model, size, settings.get("max_tokens"), provider)
    return in_tier(usual, model, provider, tier)


def own_estimate(estimate: Any, messages: Sequence[ModelMessage]) -> Any:
    """Give the request's messages to an `estimate` of `model_steps` that takes an argument."""
    if callable(estimate) and inspect.signature(estimate).parameters:
        return lambda: estimate(list(messages))
    return estimate


class Metering:
    """Is told what comes of one request, so that it can be charged however it ends."""

    def __init__(self) -> None:
        self.reply: ModelResponse | None = None
        self.stream: StreamedResponse | None = None

    def so_far(self) -> ModelResponse | None:
        """Return as much of the reply as has come."""
        return self.stream.get() if self.reply is None and self.stream is not None else self.reply


@asynccontextmanager
async def metering(
    model: Model,
    messages: Sequence[ModelMessage],
    parameters: ModelRequestParameters,
    estimate: Usage | None = None,
) -> AsyncIterator[Metering]:
    """Charge the request that is made inside. Give an `estimate` unless the step has its own."""
    raise_if_refused()
    provider, made = _provider(model), Metering()
    try:
        async with ModelCall(_name(model.model_name), provider, estimate) as call:
            try:
                yield made
            except BaseException as error:
                if (reply := made.so_far()) is None and _cost_nothing(error):
                    call.refused()
                else:
                    _cut_off(call, reply, _size_of_request(messages, parameters))
                raise
            reply = made.so_far()
            if reply and reply.usage.total_tokens and reply.state in ("complete", "suspended"):
                counts = _counts_of(reply, parameters)
                record(call, reply.pricing_provider or provider, counts, _name(model.model_name))
            elif reply and reply.state == "suspended":
                call.refused()  # a job in the background is charged by the poll that finds it done
            else:
                _cut_off(call, reply, _size_of_request(messages, parameters))
    except BudgetExceeded as refusal:
        note(refusal)
        raise


def _cut_off(call: ModelCall, reply: ModelResponse | None, request_bytes: int) -> None:
    """Charge what the provider has counted so far, or else a guess, and the estimate's rest."""
    used = reply.usage if reply else RequestUsage()
    guessed = guess(request_bytes, _size(reply.parts) if reply else 0, used.input_tokens)
    cached = used.cache_read_tokens + used.cache_write_tokens
    seen = Usage(
        max(guessed.input_tokens, cached),
        max(guessed.output_tokens, used.output_tokens),
        cache_read_tokens=used.cache_read_tokens,
        cache_write_tokens=used.cache_write_tokens,
    )
    call.cut_off(seen)


def _counts_of(reply: ModelResponse, parameters: ModelRequestParameters) -> list[Count]:
    usage = reply.usage
    units = {name: count for name, count in vars(usage).items() if name not in _NOT_UNITS}
    counts = [Count(reply.model_name or "", units, reply.provider_details or {}, usage.cost)]
    # Anthropic's advisor is another model, whose tokens are only among the details.
    advice = {
        name.removeprefix("advisor_"): count
        for name, count in usage.details.items()
        if name.startswith("advisor_")
    }
    if advice and usage.cost is None:
        advisors = (it.model for it in parameters.native_tools if isinstance(it, AdvisorTool))
        counts.append(Count(next(advisors, counts[0].model), anthropic_units(advice)))
    return counts


def _cost_nothing(error: BaseException) -> bool:
    if isinstance(error, ModelAPIError) and error.in_stream:
        return False
    if isinstance(error, ModelHTTPError):
        return status_is_free(error.status_code)
    was_unsent = getattr(error, "phase", None) in ("pool", "connect")
    return was_unsent or isinstance(error, UserError | NotImplementedError) or cost_nothing(error)


def _senders(model: Model) -> Iterator[Model]:
    inner = model
    while isinstance(inner, WrapperModel):
        inner = inner.wrapped
    if isinstance(inner, FallbackModel):
        for each in inner.models:
            yield from _senders(each)
    else:
        yield model


def _name(name: str) -> str:
    return model_name(name) or "unknown"


def _provider(model: Model) -> str:
    return provider_at(model.base_url or "", _name(model.model_name), model.system)


def _size_of_request(messages: Sequence[ModelMessage], parameters: ModelRequestParameters) -> int:
    tools = (*parameters.function_tools, *parameters.output_tools)
    size = sum(size_of([it.name, it.description, it.parameters_json_schema]) for it in tools)
    if parameters.output_object is not None:
        size += size_of(parameters.output_object.json_schema)
    # Each request keeps the instructions that it was sent with, and only the last are sent again.
    kept = (getattr(message, "instructions", None) for message in reversed(messages))
    size += max(size_of(next(filter(None, kept), "")), _size(parameters.instruction_parts))
    return size + sum(_size(message.parts) for message in messages)


def _size(value: Any) -> int:
    if value is None:
        return 0
    if isinstance(value, str):
        return size_of(value)
    if isinstance(value, list | tuple):
        return sum(map(_size, value))
    if isinstance(file := value, BinaryContent):
        return size_of_file(file.media_type, len(file.data))
    if isinstance(value, FileUrl):
        return IMAGE_BYTES
    if hasattr(value, "part_kind"):
        return sum(_size(getattr(value, name, None)) for name in _SENT)
    if is_dataclass(value):
        return sum(len(it.name) + _size(getattr(value, it.name, None)) for it in fields(value))
    return size_of(value)
