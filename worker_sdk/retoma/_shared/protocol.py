"""What workers and servers tell each other of their own abilities."""

from retoma.v1.history_pb2 import KIND_SIGNAL, KIND_STARTED, Event

# The revision of the worker protocol that this release speaks. That of 0.1.0 is zero.
PROTOCOL = 1

# The origin of a call through a stub, which stands for whichever function has its name.
STUB = "?"

ReadKey = tuple[int, int, str]


def read_key(event: Event) -> ReadKey:
    """Return what an input has in common with its entry in `Record.reads`."""
    if event.kind == KIND_STARTED:
        return KIND_STARTED, event.step, event.name
    return event.kind, event.number if event.kind == KIND_SIGNAL else event.step, ""
