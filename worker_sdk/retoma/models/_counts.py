"""Turns what a provider counted into usage, and guesses where it has counted nothing."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from functools import lru_cache
from typing import Any

import genai_prices
from pydantic import BaseModel

from retoma import Usage
from retoma._authoring.integration import ModelCall, UnknownPrice, load_prices, priced

# A guess takes text to be like English. An estimate is more generous.
_BYTES_PER_TOKEN = 4
# An image costs about as much as this many bytes of text, however large its file is.
IMAGE_BYTES = 6_000
# A document or a recording costs about as much as text of this share of its size.
FILE_SHARE = 0.1
_IN_USAGE = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")
# Fields of a request or a reply that choose among a model's prices.
TIERS = ("service_tier", "speed")

# At import, since the first call would otherwise hold up a worker's loop for about a second.
load_prices()


@dataclass
class Count:
    """Holds what one model has used for one request, under genai-prices' names for the units."""

    model: str
    units: dict[str, Any]
    # The reply's own fields, among which may be the tier that served it.
    served: Mapping[str, Any] = field(default_factory=dict)
    # The cost, if the provider has said it.
    usd: Any = None


def record(call: ModelCall, provider: str, counts: list[Count], asked_for: str) -> None:
    """End the call with these counts. All are recorded, even if one has no price and so fails.

    `asked_for` is the model's name in the request, which may be the one that has a `set_price`.
    """
    failure = None
    for count in counts:
        units = {name: number for name, number in count.units.items() if number}
        tokens = {name: units.pop(name, 0) for name in _IN_USAGE}
        # Some compatible servers leave cached tokens out of the input, as Anthropic does.
        cached = tokens["cache_read_tokens"] + tokens["cache_write_tokens"]
        if cached > tokens["input_tokens"]:
            tokens["input_tokens"] += cached
        if (usd := count.usd) is None:
            usd = _cost_in_tier(count, provider, tokens, units, asked_for)
        try:
            call.record(Usage(usd=usd, **tokens), model_name(count.model), **units)
        except UnknownPrice as error:
            failure = error
    if failure is not None:
        raise failure


def guess(request_bytes: int, reply_bytes: int, input_tokens: int = 0) -> Usage:
    """Guess what a call used from the size of its text, so that it is never free."""
    input_tokens = input_tokens or max(1, request_bytes // _BYTES_PER_TOKEN)
    return Usage(input_tokens, -(-reply_bytes // _BYTES_PER_TOKEN))


def size_of(value: object) -> int:
    """Return the bytes of text in a request or a reply, with a stand-in for each inline file."""
    if isinstance(value, str):
        if value.startswith("data:") and ";base64," in value[:100]:
            return size_of_file(value[5:100], len(value) * 3 // 4)
        return len(value) if value.isascii() else len(value.encode(errors="replace"))
    if isinstance(value, BaseModel):
        value = dict(value)
    if isinstance(value, Mapping):
        if value.get("type") == "base64" and isinstance(data := value.get("data"), str):
            return size_of_file(str(value.get("media_type")), len(data) * 3 // 4)
        return sum(len(str(key)) + size_of(it) for key, it in value.items() if it is not None)
    if isinstance(value, list | tuple):
        return sum(map(size_of, value))
    return len(str(value)) if isinstance(value, int | float) else 0


def size_of_file(media_type: str, size: int) -> int:
    """Return how many bytes of text would cost about as much as this file."""
    if media_type.startswith("text/"):
        return size
    is_image = media_type.startswith("image/")
    return IMAGE_BYTES if is_image else max(IMAGE_BYTES, int(size * FILE_SHARE))


def model_name(name: object) -> str:
    """Return a name that usage can be recorded under, whatever a provider or a test has chosen."""
    printable = "".join(filter(str.isprintable, name)) if isinstance(name, str) else ""
    return printable.encode()[:200].decode(errors="ignore")


@lru_cache(maxsize=256)
def provider_at(url: str, model: str, default: str) -> str:
    """Return genai-prices' id of the provider that serves a model at this address."""
    with suppress(LookupError):
        return genai_prices.calc_price(
            genai_prices.Usage(), model, provider_api_url=url
        ).provider.id
    return default


def usual_and_tier_prices(
    used: genai_prices.Usage, model: str, provider: str, tier: dict[str, str]
) -> tuple[Decimal, Decimal]:
    """Return the listed cost in the usual tier and in `tier`. Raises `LookupError` if unlisted."""
    usual, special = (
        genai_prices.calc_price(used, model, provider_id=provider or None, price_context=context)
        for context in (None, tier)
    )
    return usual.total_price, special.total_price


def _cost_in_tier(
    count: Count, provider: str, tokens: dict[str, int], units: dict[str, Any], asked_for: str
) -> Any:
    """Return the cost if the reply's tier has prices of its own, or else None.

    The tier scales the usual cost, so that it also applies to a price from `set_price`.
    """
    tier = {name: it for name in TIERS if isinstance(it := count.served.get(name), str)}
    model = model_name(count.model) or asked_for
    if not set(tier.values()) - {"default", "standard"}:
        return None
    used = genai_prices.Usage(**tokens, **units)
    with suppress(LookupError):
        usual, special = usual_and_tier_prices(used, model, provider, tier)
        if usual and special != usual:
            own = priced(Usage(usd=None, **tokens), model, provider, asked_for=asked_for, **units)
            return own.usd * special / usual
    return None
