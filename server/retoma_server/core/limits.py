"""How much one run may hold."""

from dataclasses import dataclass

MIB = 1024 * 1024


@dataclass(frozen=True, slots=True)
class Limits:
    payload_bytes: int = 16 * MIB
    payload_depth: int = 100
    name_bytes: int = 512
    labels: int = 32
    history_records: int = 250_000
    history_bytes: int = 1024 * MIB
    stream_bytes: int = 256 * MIB
    pending_steps: int = 50_000
    inbox_inputs: int = 100_000
    inbox_bytes: int = 256 * MIB
    tree_depth: int = 64
    # A caller whose server was lost gets this many seconds of working service to come back in.
    lost_server_grace: float = 30.0
