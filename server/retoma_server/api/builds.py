"""Serves the Builds call, which says which versions of the code are needed or running."""

from collections import Counter

from retoma.v1.history_pb2 import Empty
from retoma.v1.run_service_pb2 import Build, BuildList
from retoma_server.api.caller import Caller
from retoma_server.engine.engine import Engine


class Builds:
    """Lists each build with its open pinned runs and its live workers."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def builds(self, caller: Caller, request: Empty) -> BuildList:
        builds = {
            name: Build(name=name, open_runs=open_runs, oldest_run=oldest)
            for name, open_runs, oldest in await self._engine.store.stats.pinned(caller.namespace)
        }
        workers = Counter(
            worker.info.build
            for worker in self._engine.membership.workers.values()
            if worker.namespace == caller.namespace and worker.info.build
        )
        for name, count in workers.items():
            builds.setdefault(name, Build(name=name)).workers = count
        return BuildList(builds=[builds[name] for name in sorted(builds)])
