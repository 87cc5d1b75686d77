"""Describes an answer that the run's code would not take, for whoever gave it."""

from retoma._payloads.failures import clip
from retoma._shared.errors import InvalidPayload
from retoma.v1.history_pb2 import Event, Problem, Rejection

_LARGEST_ANSWER = 32 * 1024
_MOST_PROBLEMS = 20


def rejection_for(refusal: InvalidPayload) -> Rejection:
    """Build the reasons for a rejection, without the answer."""
    return Rejection(reason=clip(str(refusal), 2000), problems=problems_of(refusal))


def rejection_of(answer: Event, refusal: InvalidPayload) -> Rejection:
    """Build what a question shows of its last answer."""
    rejection = rejection_for(refusal)
    rejection.actor = answer.actor
    if answer.payload.ByteSize() <= _LARGEST_ANSWER:
        rejection.answer.CopyFrom(answer.payload)
    return rejection


def problems_of(refusal: InvalidPayload) -> list[Problem]:
    return [
        Problem(path=[clip(part, 200) for part in path], reason=clip(reason, 500))
        for path, reason in refusal._problems[:_MOST_PROBLEMS]
    ]


def mismatch(signal: str) -> InvalidPayload:
    """Build the refusal of an answer that is valid, but not what its wait asks for."""
    return InvalidPayload(
        f"the payload of signal {signal!r} does not fit the `match=` of the wait that it answers"
    )
