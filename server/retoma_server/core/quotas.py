"""How much one run may hold."""

from dataclasses import dataclass

MIB = 1024 * 1024


@dataclass(frozen=True, slots=True)
class Limits:
    # One argument, result, signal or answer.
    payload_bytes: int = 16 * MIB
    # How deeply a caller's JSON may nest.
    payload_depth: int = 100
    # An id, a key, a hook's token, a label, or the name of a workflow, signal or queue.
    name_bytes: int = 512
    # Labels on one run.
    labels: int = 32
    # Records in a run's history since it last continued as new.
    history_records: int = 250_000
    # The size of those records.
    history_bytes: int = 1024 * MIB
    # All that one run has emitted to its streams.
    stream_bytes: int = 256 * MIB
    # Activities, timers, children and hooks that one run waits for at once.
    pending_steps: int = 50_000
    # Signals are refused while this many inputs wait for a run's code.
    inbox_inputs: int = 100_000
    # Signals are refused while the inputs that wait are this large.
    inbox_bytes: int = 256 * MIB
    # Levels of children below one run.
    tree_depth: int = 64
