"""Defines what a worker and its server both count as the end of some of the worker's work."""

from collections.abc import Iterable

from retoma.v1.history_pb2 import Event


def ended_by_turn(events: Iterable[Event]) -> list[int]:
    """List the turn itself, as step zero, and the steps whose results are piggybacked on it."""
    return [0, *[event.step for event in events if event.claim]]
