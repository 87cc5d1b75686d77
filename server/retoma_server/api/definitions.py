"""Tells callers what workers have registered, and holds their calls to it."""

from dataclasses import dataclass

from retoma._shared.errors import InvalidArgument, RunNotFound
from retoma.v1.run_service_pb2 import StartRequest
from retoma.v1.worker_service_pb2 import Definition
from retoma_server.api.caller import Caller
from retoma_server.api.roles import authorise, may
from retoma_server.api.router import Api
from retoma_server.engine.catalog import SIGNAL, WORKFLOW


@dataclass(frozen=True)
class Registered:
    """Holds the workflows of a namespace, and the JSON Schema of each of its signals."""

    workflows: list[Definition]
    signals: dict[str, str]


def registered_for(api: Api, caller: Caller) -> Registered | None:
    """Return what the caller's namespace has, or None if the caller may not read its runs."""
    if not may(caller.role, "Describe"):
        return None
    catalog, namespace = api.engine.catalog, caller.namespace

    def all_of(kind: str) -> list[Definition]:
        found = (catalog.get(namespace, kind, name) for name in catalog.names(namespace, kind))
        return [definition for definition in found if definition is not None]

    return Registered(all_of(WORKFLOW), {it.name: it.signals[it.name] for it in all_of(SIGNAL)})


async def require_run_of(api: Api, caller: Caller, method: str, run_id: str, workflow: str) -> None:
    """Refuse a call that takes a run for one of another workflow, whose types it does not have."""
    authorise(caller, method)
    found = await api.engine.find(caller.namespace, api.checks.name(run_id, "the run's id"))
    if found.workflow != workflow:
        raise RunNotFound(
            f"run {run_id!r} is not a run of workflow {workflow!r:.200}: check the id, or name "
            "the run's own workflow in the path"
        )


def put_in_order(api: Api, caller: Caller, method: str, start: StartRequest) -> None:
    """Sort a start's named arguments by their parameters, since 0.1.0 takes them by position."""
    authorise(caller, method)
    engine, workflow = api.engine, start.workflow
    if (known := engine.catalog.get(caller.namespace, WORKFLOW, workflow)) is None:
        raise InvalidArgument(
            f"no worker has registered {workflow!r:.200}, so its parameters are not known: start "
            "one, or give args as a list"
        )
    places = {parameter.name: place for place, parameter in enumerate(known.parameters)}
    start.args.sort(key=lambda argument: places.get(argument.name, len(places)))
    goes_by_position = any(
        worker.namespace == caller.namespace and not worker.info.protocol
        for worker in engine.membership.workers.values()
        if any(it.name == workflow for it in worker.info.workflows)
    )
    for name, argument in zip(places, start.args if goes_by_position else (), strict=False):
        if argument.name != name:
            raise InvalidArgument(
                f"a worker of 0.1.0 serves {workflow!r}, and takes arguments by position: give "
                f"{name!r} too, or upgrade it"
            )
