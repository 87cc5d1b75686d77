"""Defines the error that embedded Postgres raises."""

from retoma._shared.errors import RetomaError


class EmbeddedPostgresError(RetomaError):
    """Embedded Postgres cannot be found, set up or started."""
