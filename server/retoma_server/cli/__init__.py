"""Implements the `retoma` command."""

from retoma_server.cli.app import main

__all__ = ["main"]
