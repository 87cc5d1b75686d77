"""What embedded Postgres raises."""

from retoma._errors import RetomaError


class EmbeddedPostgresError(RetomaError):
    """Embedded Postgres cannot be found, set up or started."""
