"""Tests workflows on the real engine and worker, in one process, with time that skips."""

from retoma.testing._environment import Environment

__all__ = ["Environment"]
