"""Serves the API over gRPC."""
