"""Who is calling."""

from dataclasses import dataclass

DEFAULT_NAMESPACE = "default"


@dataclass(frozen=True, slots=True)
class Caller:
    namespace: str = DEFAULT_NAMESPACE
    # The name of the caller's token; empty on a server without authentication.
    name: str = ""
    role: str = "admin"
    # The seconds that the caller gave this call.
    timeout: float | None = None
