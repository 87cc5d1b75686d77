"""Defines `activity_info` and `heartbeat`, by which an activity reads and reports its attempt."""

from typing import Any

from retoma._payloads.codec import encode_loose
from retoma._replay.attempt import ActivityInfo, current_activity
from retoma._shared.errors import RetomaError


def activity_info() -> ActivityInfo:
    """Describe the attempt that is running."""
    if (info := current_activity.get()) is None:
        raise RetomaError("activity_info() and heartbeat() work only inside an activity")
    return info


def heartbeat(progress: Any = None) -> None:
    """Show that the attempt is alive. The next attempt can read `progress`."""
    report = activity_info()._on_heartbeat
    encoded = None if progress is None else encode_loose(progress, "the heartbeat's progress")
    if report is not None:
        report(encoded)
