"""Defines how much one run may hold."""

from dataclasses import dataclass

MIB = 1024 * 1024


@dataclass(frozen=True, slots=True)
class Limits:
    """Bounds the size of payloads, names and runs. Each field is a `--max-...` flag."""

    payload_bytes: int = 16 * MIB
    """One argument, result, signal or answer."""
    webhook_bytes: int = 4 * MIB
    """The body of a request to a webhook, which is read before its sender is known."""
    payload_depth: int = 100
    """How deeply a caller's JSON may nest."""
    name_bytes: int = 512
    """An id, a key, a hook's token, a label, or the name of a workflow, signal or queue."""
    labels: int = 32
    """Labels on one run."""
    history_records: int = 250_000
    """Records in a run's history since it last continued as new."""
    history_bytes: int = 1024 * MIB
    """The size of those records."""
    stream_bytes: int = 256 * MIB
    """All that one run has emitted to its streams."""
    pending_steps: int = 50_000
    """Activities, timers, children and hooks that one run waits for at once."""
    inbox_inputs: int = 100_000
    """Signals are refused while this many inputs wait for a run's code."""
    inbox_bytes: int = 256 * MIB
    """Signals are refused while the inputs that wait are this large."""
    open_updates: int = 1000
    """Updates that wait, or are being handled, in one run."""
    tree_depth: int = 64
    """Levels of children below one run."""
