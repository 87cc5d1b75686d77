"""Runs a private Postgres cluster that lives and dies with its Python process."""

from retoma_server.embedded.cluster import EmbeddedPostgres
from retoma_server.embedded.errors import EmbeddedPostgresError

__all__ = ["EmbeddedPostgres", "EmbeddedPostgresError"]
