"""Serves the Delete call, which removes an ended run."""

from retoma.v1.history_pb2 import Empty
from retoma.v1.run_service_pb2 import DeleteRequest
from retoma_server.api.caller import Caller
from retoma_server.api.checks import Checks
from retoma_server.api.replies import keeps_reply
from retoma_server.engine.deleting import delete_run, finish_deletions
from retoma_server.engine.engine import Engine
from retoma_server.engine.tasks import log


class Deleting:
    """Deletes an ended run and its history at a caller's request."""

    def __init__(self, engine: Engine, checks: Checks) -> None:
        self._engine = engine
        self._checks = checks

    @keeps_reply(Empty)
    async def delete(self, caller: Caller, request: DeleteRequest) -> Empty:
        engine, run_id = self._engine, self._checks.name(request.id, "the run's id")
        if request.execution:
            found = await engine.store.runs.find(caller.namespace, run_id)
            if found is None or found.key.hex() != request.execution:
                await finish_deletions(engine)  # the first call may have been cut short
                return Empty()
        else:
            found = await engine.find(caller.namespace, run_id)
        if (listed := await engine.store.runs.get(found.key)) is not None:
            await delete_run(engine, listed, tree=request.tree)
            log.info("run deleted", namespace=caller.namespace, run=run_id, by=caller.name)
            await finish_deletions(engine)
        return Empty()
