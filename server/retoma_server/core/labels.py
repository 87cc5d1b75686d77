"""Changes a run's labels from within, under the limits that a caller's labels have."""

from collections.abc import Mapping

from retoma._shared.errors import InvalidArgument, LimitExceeded, RetomaError
from retoma._shared.names import check_name
from retoma.v1.worker_service_pb2 import Turn
from retoma_server.core.decision import Decision


def over_limit(decision: Decision, labels: Mapping[str, str], count: int) -> RetomaError | None:
    """Say why a run may not have `count` labels, among them these, if it may not."""
    limits = decision.world.limits
    if count > limits.labels:
        return LimitExceeded(f"a run would have {count} labels, and the limit is {limits.labels}")
    try:
        for name, value in labels.items():
            check_name(name, "a label's name", limits.name_bytes)
            check_name(value or "-", f"label {name!r}", limits.name_bytes)
    except InvalidArgument as error:
        return error
    return None


def names_after(decision: Decision, turn: Turn) -> set[str]:
    return {*decision.state.label_names, *turn.labels}.difference(turn.removed_labels)


def apply(decision: Decision, turn: Turn) -> None:
    changes = decision.run.change()
    decision.state.label_names[:] = sorted(names_after(decision, turn))
    changed = {**turn.labels, **dict.fromkeys(turn.removed_labels)}
    changes.relabelled = (changes.relabelled or {}) | changed
