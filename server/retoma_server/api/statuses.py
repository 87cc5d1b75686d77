"""Maps errors to gRPC and HTTP statuses. No other module does."""

from grpc import StatusCode

from retoma._shared import errors as errors

_STATUSES: dict[type, tuple[StatusCode, int]] = {
    errors.InvalidArgument: (StatusCode.INVALID_ARGUMENT, 400),
    errors.InvalidPayload: (StatusCode.INVALID_ARGUMENT, 422),
    errors.PayloadTooLarge: (StatusCode.INVALID_ARGUMENT, 413),
    errors.Unauthenticated: (StatusCode.UNAUTHENTICATED, 401),
    errors.PermissionDenied: (StatusCode.PERMISSION_DENIED, 403),
    errors.NotFound: (StatusCode.NOT_FOUND, 404),
    errors.RunExists: (StatusCode.ALREADY_EXISTS, 409),
    errors.AlreadySent: (StatusCode.ALREADY_EXISTS, 409),
    errors.RunClosed: (StatusCode.FAILED_PRECONDITION, 409),
    errors.HookClosed: (StatusCode.FAILED_PRECONDITION, 409),
    errors.LimitExceeded: (StatusCode.FAILED_PRECONDITION, 409),
    errors.QueryFailed: (StatusCode.FAILED_PRECONDITION, 409),
    errors.Overloaded: (StatusCode.RESOURCE_EXHAUSTED, 429),
    errors.Unavailable: (StatusCode.UNAVAILABLE, 503),
    errors.DeadlineExceeded: (StatusCode.DEADLINE_EXCEEDED, 504),
    BaseException: (StatusCode.INTERNAL, 500),
}


def grpc_code(error: Exception) -> StatusCode:
    return _statuses(error)[0]


def http_status(error: Exception) -> int:
    return _statuses(error)[1]


def _statuses(error: Exception) -> tuple[StatusCode, int]:
    return next(_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES)
