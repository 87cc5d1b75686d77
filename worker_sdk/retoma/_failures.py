"""Exceptions as they cross processes: described in a `Failure` or an `Error`, never pickled."""

import asyncio
import traceback
from types import TracebackType
from typing import Any

from retoma import _errors as errors
from retoma._payloads import codec_for, encode_loose
from retoma.v1 import history_pb2 as history
from retoma.v1.history_pb2 import Error, Failure, Payload

ERROR_TRAILER = "retoma-error"

_LONGEST_MESSAGE = 8_000
_LONGEST_TRACEBACK = 16_000
_LARGEST_DETAILS = 256_000
_MOST_CAUSES = 8
_BY_NAME = {
    name: kind
    for name, kind in vars(errors).items()
    if isinstance(kind, type) and issubclass(kind, errors.RetomaError)
}


def error_message(error: errors.RetomaError) -> Error:
    return Error(type=type(error).__name__, message=clip(str(error), _LONGEST_MESSAGE))


def refusal(kind: str, message: str) -> errors.RetomaError:
    return _BY_NAME.get(kind, errors.RetomaError)(message)


def failure_of(error: BaseException, depth: int = 0) -> Failure:
    """Never raises, and is bounded in size, whatever the exception is like."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    failure = Failure(type=type(error).__name__, message=_message(error))
    trace = _users_frames(error.__traceback__)
    if isinstance(error, errors.RemoteError) and depth:
        failure.type, trace = clip(error.type, 200), error.traceback
    elif isinstance(error, errors.RemoteError):
        # What was raised first stays the headline; where it surfaced is added to its traceback.
        failure.type, trace = clip(error.type, 200), f"{trace}\nRaised at:\n{error.traceback}"
    elif isinstance(error, asyncio.CancelledError):
        failure.reason = history.REASON_CANCELLED
    failure.traceback = clip(trace, _LONGEST_TRACEBACK)
    if isinstance(error, errors.RemoteError | errors.FatalError | errors.RetryableError):
        _attach_details(failure, getattr(error, "details", None))
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    if isinstance(error, BaseExceptionGroup):
        cause = error.exceptions[0]
    if cause is not None and depth < _MOST_CAUSES and not isinstance(cause, asyncio.CancelledError):
        failure.cause.CopyFrom(failure_of(cause, depth + 1))
    return failure


def exception_for(failure: Failure, kind: type[errors.RemoteError]) -> errors.RetomaError:
    """What the receiver of a failure raises. `kind` is the class for an error in users' code."""
    if failure.reason == history.REASON_DEADLINE:
        cause = _remote(failure.cause, errors.ActivityError) if failure.HasField("cause") else None
        return errors.DeadlineExceeded(failure.message, cause=cause)
    if failure.type == "RunCancelled" and failure.reason:
        return errors.RunCancelled(failure.message)
    if failure.reason == history.REASON_REFUSED and kind is not errors.RunFailed:
        return refusal(failure.type, failure.message)
    return _remote(failure, kind)


def clip(text: str, longest: int) -> str:
    if len(text) > longest:
        half = longest // 2
        text = f"{text[:half]} [{len(text) - 2 * half:,} characters cut] {text[-half:]}"
    return text.encode(errors="backslashreplace").decode()


def _remote(failure: Failure, kind: type[errors.RemoteError]) -> errors.RemoteError:
    error = kind(
        failure.message,
        type=failure.type,
        details=untyped(failure.details) if failure.HasField("details") else None,
        cause=_remote(failure.cause, errors.RemoteError) if failure.HasField("cause") else None,
        traceback=failure.traceback,
    )
    if failure.traceback:
        error.add_note(f"Remote traceback:\n{failure.traceback.rstrip()}")
    return error


def untyped(payload: Payload) -> Any:
    if payload.HasField("data"):
        return payload.data
    return codec_for().decode(payload.json.encode(), "the payload") if payload.json else None


def _message(error: BaseException) -> str:
    try:
        text = error.message if isinstance(error, errors.RemoteError) else str(error)
        return clip(str(text), _LONGEST_MESSAGE)
    except Exception:
        return "(the exception's __str__ failed)"


def _attach_details(failure: Failure, details: Any) -> None:
    if details is None:
        return
    try:
        encoded = encode_loose(details, "the error's details")
        if len(encoded) > _LARGEST_DETAILS:
            raise errors.PayloadTooLarge(f"{len(encoded):,} bytes is over {_LARGEST_DETAILS:,}")
        failure.details.json = encoded.decode()
    except Exception as problem:
        failure.message += f" (its details were dropped: {clip(str(problem), 300)})"


def _users_frames(trace: TracebackType | None) -> str:
    frames = (
        (frame, line)
        for frame, line in traceback.walk_tb(trace)
        if not str(frame.f_globals.get("__name__")).startswith("retoma.")
    )
    return "".join(traceback.StackSummary.extract(frames, limit=-50).format())
