"""Settles whether a family of runs knows its tool calls, signals and cancels by their arguments.

A family is a root with its children, forks and later histories. Each may repeat another's calls, so
all must agree. A 0.1.0 worker knows a call only by its place: a family that it may have to serve
keeps to that, and it is kept from the others.
"""

from retoma.v1.history_pb2 import Start
from retoma.v1.storage_pb2 import RunState
from retoma_server.core.decision import Decision

# The first replay rules that a 0.1.0 worker refuses.
_SEMANTICS = 2


def begin_history(decision: Decision, start: Start) -> None:
    """Choose the scheme of a new family, or hold a history to that of its own."""
    state = decision.state
    if not (state.parent or state.generation or start.HasField("fork")):
        state.keys_by_call = not decision.world.has_first_release(state.namespace)
    elif state.keys_by_call:
        start.semantics = state.semantics = max(start.semantics, _SEMANTICS)
    start.keys_by_call = state.keys_by_call


def note_first_turn(state: RunState, semantics: int) -> None:
    """Note the rules that a first turn chose. A root may have gone to a 0.1.0 worker after all."""
    state.semantics = max(state.semantics, semantics)
    state.keys_by_call &= state.semantics >= _SEMANTICS


def is_by_call(start: Start) -> bool:
    """Return whether a history, whose start has the rules that it follows, has keys by call."""
    return start.keys_by_call and start.semantics >= _SEMANTICS
