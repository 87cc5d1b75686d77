"""Defines what the SDK and the server agree on about a call: its timing and its request id."""

import json
from collections.abc import Mapping
from hashlib import blake2b

# How long after a run's deadline its caller still waits to hear how the run ended.
OUTCOME_GRACE = 2.0
# gRPC rounds a call's timeout up by as much as 3%.
GRPC_ROUNDING = 1.035

_TRAVEL = 0.1


def travel_time(budget: float) -> float:
    """Return the part of a budget that is set aside for a request and its reply to travel."""
    return min(_TRAVEL, budget / 4)


def request_id_for(target: Mapping[str, str], key: str) -> str:
    """Return the request id of a call with an idempotency key.

    The key is scoped to the call's target.
    """
    return blake2b(json.dumps([target, key]).encode(), digest_size=16).hexdigest()


def generated_id(workflow: str, request_id: str, key: bytes = b"") -> str:
    """Return the id of a run whose call names none. It follows from the request id, or the key."""
    unique = blake2b(request_id.encode(), digest_size=10).digest() if request_id else key[-10:]
    return f"{workflow[:60]}-{unique.hex()}"
