"""Raises a request's estimate to the price of the service tier that it asks for."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import genai_prices

from retoma import Usage
from retoma.models._counts import TIERS, usual_and_tier_prices


def tier_in(request: Mapping[str, Any]) -> dict[str, str]:
    """Return the tier that a request's settings ask for. A provider's own setting wins."""
    # A provider's name may come before a field's, as in `openai_service_tier`.
    return {
        field: value
        for name, value in sorted(request.items(), key=lambda item: len(item[0]))
        for field in TIERS
        if isinstance(value, str) and (name == field or name.endswith(f"_{field}"))
    }


def in_tier(estimate: Usage, model: str, provider: str, tier: dict[str, str]) -> Usage:
    """Scale an estimate up, but never down, since a provider may serve the usual tier instead."""
    if not tier:
        return estimate
    used = genai_prices.Usage(
        input_tokens=estimate.input_tokens, output_tokens=estimate.output_tokens
    )
    with suppress(LookupError):
        usual, special = usual_and_tier_prices(used, model, provider, tier)
        if special > usual > 0:
            return estimate.model_copy(update={"usd": estimate.usd * special / usual})
    return estimate
