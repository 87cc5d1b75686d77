"""Defines client interceptors that give each gRPC call the time left as its deadline."""

from typing import Any, NamedTuple

import grpc
from grpc import aio

from retoma._shared import errors
from retoma._shared.time_left import time_left
from retoma.propagation._wire import BUDGET_KEY, SMALLEST_BUDGET, in_milliseconds


class DeadlineExceeded(errors.DeadlineExceeded, aio.AioRpcError):
    """No time was left for a call.

    This is also a gRPC error, because grpc.aio logs any other kind as a crash in its callbacks.
    """

    def __init__(self, message: str) -> None:
        code = grpc.StatusCode.DEADLINE_EXCEEDED
        aio.AioRpcError.__init__(self, code, aio.Metadata(), aio.Metadata(), message)
        self.args = (message,)
        self.cause = None


class _SyncDetails(NamedTuple):
    """Holds the details of a blocking call, with its shortened timeout."""

    method: str
    timeout: float
    metadata: Any
    credentials: Any
    wait_for_ready: Any
    compression: Any


def _bound(details: Any, left: float) -> tuple[float, list[Any]]:
    if left < SMALLEST_BUDGET:
        # gRPC would send a call whose timeout is zero.
        method = details.method.decode() if isinstance(details.method, bytes) else details.method
        raise DeadlineExceeded(f"no time is left to call {method}, so nothing was sent")
    timeout = left if details.timeout is None else min(left, details.timeout)
    # The timeout that gRPC shows the server is rounded up, so the exact one goes along.
    metadata = [pair for pair in details.metadata or () if pair[0] != BUDGET_KEY]
    return timeout, [*metadata, (BUDGET_KEY, in_milliseconds(timeout))]


async def _intercept(self: object, continuation: Any, client_call_details: Any, sent: Any) -> Any:
    details = client_call_details
    if (left := time_left()) is not None:
        timeout, metadata = _bound(details, left)
        details = details._replace(timeout=timeout, metadata=aio.Metadata(*metadata))
    return await continuation(details, sent)


def _intercept_sync(self: object, continuation: Any, client_call_details: Any, sent: Any) -> Any:
    details = client_call_details
    if (left := time_left()) is not None:
        timeout, metadata = _bound(details, left)
        details = _SyncDetails(
            details.method,
            timeout,
            metadata,
            details.credentials,
            getattr(details, "wait_for_ready", None),
            getattr(details, "compression", None),
        )
    return continuation(details, sent)


# grpc.aio registers an interceptor for only one call type, whatever its base classes.
class _UnaryUnary(aio.UnaryUnaryClientInterceptor):
    """Bounds async calls that have one request and one reply."""

    intercept_unary_unary: Any = _intercept


class _UnaryStream(aio.UnaryStreamClientInterceptor):
    """Bounds async calls that stream their replies."""

    intercept_unary_stream: Any = _intercept


class _StreamUnary(aio.StreamUnaryClientInterceptor):
    """Bounds async calls that stream their requests."""

    intercept_stream_unary: Any = _intercept


class _StreamStream(aio.StreamStreamClientInterceptor):
    """Bounds async calls that stream in both directions."""

    intercept_stream_stream: Any = _intercept


class _Sync(
    grpc.UnaryUnaryClientInterceptor,
    grpc.UnaryStreamClientInterceptor,
    grpc.StreamUnaryClientInterceptor,
    grpc.StreamStreamClientInterceptor,
):
    """Bounds blocking calls of all four types."""

    intercept_unary_unary: Any = _intercept_sync
    intercept_unary_stream: Any = _intercept_sync
    intercept_stream_unary: Any = _intercept_sync
    intercept_stream_stream: Any = _intercept_sync


def grpc_interceptors() -> list[aio.ClientInterceptor]:
    """Return interceptors for `grpc.aio.insecure_channel(address, interceptors=...)`.

    A call's deadline becomes the time left, unless its own timeout is shorter. With no time left it
    raises `DeadlineExceeded` and sends nothing. With no budget it is left alone.
    """
    return [_UnaryUnary(), _UnaryStream(), _StreamUnary(), _StreamStream()]


def sync_grpc_interceptors() -> list[Any]:
    """Return interceptors that do for a blocking channel what `grpc_interceptors` does.

    Use them as in `grpc.intercept_channel(channel, *sync_grpc_interceptors())`.
    """
    return [_Sync()]
