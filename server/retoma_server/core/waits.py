"""The signals that a run's code says it is waiting for."""

from retoma.v1 import storage_pb2 as stored
from retoma.v1.worker_service_pb2 import Turn
from retoma_server.core import lanes, steps
from retoma_server.core.decision import Decision
from retoma_server.core.run import WAITS


def set_waits(decision: Decision, turn: Turn) -> None:
    if not turn.waits.waits or decision.state.cancel_stage in steps.CANCEL_UNSEEN:
        decision.run.drop(WAITS)
        return
    decision.run.put(
        stored.Item(
            step=WAITS,
            kind=stored.ITEM_KIND_WAITS,
            lane=lanes.asking(decision.state.namespace),
            since=decision.now,
            waits=turn.waits.waits,
        )
    )
