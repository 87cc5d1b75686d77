"""What workers have registered: names, queues and schemas."""

from retoma.v1.worker_service_pb2 import Definition, WorkerInfo
from retoma_server.store.base import MemberStore

WORKFLOW = "workflow"
ACTIVITY = "activity"
SIGNAL = "signal"


class Catalog:
    def __init__(self, store: MemberStore) -> None:
        self._store = store
        self._definitions: dict[tuple[str, str, str], Definition] = {}

    def get(self, namespace: str, kind: str, name: str) -> Definition | None:
        return self._definitions.get((namespace, kind, name))

    def names(self, namespace: str, kind: str) -> list[str]:
        return sorted(key[2] for key in self._definitions if key[:2] == (namespace, kind))

    async def register(self, namespace: str, worker: WorkerInfo) -> None:
        definitions = {(WORKFLOW, each.name): each for each in worker.workflows}
        definitions |= {(ACTIVITY, each.name): each for each in worker.activities}
        for name, schema in worker.signals.items():
            definitions[SIGNAL, name] = Definition(name=name, signals={name: schema})
        await self._store.define(
            namespace,
            {key: each.SerializeToString(deterministic=True) for key, each in definitions.items()},
        )

    async def refresh(self) -> None:
        self._definitions = {
            (namespace, kind, name): Definition.FromString(body)
            for namespace, kind, name, body in await self._store.definitions()
        }
