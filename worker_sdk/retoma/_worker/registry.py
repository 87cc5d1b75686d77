"""The workflows, activities and resources that a worker was given."""

from collections.abc import Iterable
from types import ModuleType
from typing import Any

from retoma._activities import Activity
from retoma._errors import InvalidArgument
from retoma._protocol import PROTOCOL
from retoma._resources import Resource
from retoma._signals import Signal
from retoma._wire import schema_text
from retoma._worker.fingerprint import fingerprint
from retoma._workflows import Workflow
from retoma.v1.worker_service_pb2 import WorkerInfo

_KINDS = (Workflow, Activity, Resource, Signal)


class Registry:
    def __init__(self, sources: Iterable[object]) -> None:
        self.workflows: dict[str, Workflow[..., Any]] = {}
        self.activities: dict[str, Activity[..., Any]] = {}
        self.resources: list[Resource[Any]] = []
        self.signals: dict[str, Signal[Any]] = {}
        for source in sources:
            if isinstance(source, ModuleType):
                for value in list(vars(source).values()):
                    if isinstance(value, _KINDS):
                        self._add(value)
            elif isinstance(source, _KINDS):
                self._add(source)
            else:
                raise InvalidArgument(
                    f"{source!r:.100} is not a module, and is not marked with @workflow, "
                    "@activity or @resource"
                )
        if not self.workflows and not self.activities:
            raise InvalidArgument(
                "there is nothing to run: no function is marked with @workflow or @activity"
            )

    def describe(self, queue: str | None) -> WorkerInfo:
        """Also resolves every annotation, so that a bad one fails at start."""
        info = WorkerInfo(protocol=PROTOCOL)
        info.fingerprint = fingerprint(workflow.fn for workflow in self.workflows.values())
        for workflow in self.workflows.values():
            described = info.workflows.add(name=workflow.name, queue=queue or workflow.queue)
            described.variadic = workflow._signature.variadic
            for name, schema, required in workflow._signature.parameters():
                described.parameters.add(name=name, schema=schema_text(schema), required=required)
            for signal in workflow._signals.values():
                described.signals[signal.name] = info.signals[signal.name] = signal._schema
        for activity in self.activities.values():
            _ = activity._signature.result
            info.activities.add(name=activity.name, queue=queue or activity.queue)
        for signal in self.signals.values():
            info.signals[signal.name] = signal._schema
        return info

    def _add(self, value: Any) -> None:
        if isinstance(value, Signal):
            self.signals[value.name] = value
        elif isinstance(value, Resource):
            if value not in self.resources:
                self.resources.append(value)
        else:
            table: dict[str, Any] = (
                self.workflows if isinstance(value, Workflow) else self.activities
            )
            if (other := table.setdefault(value.name, value)).fn is not value.fn:
                raise InvalidArgument(
                    f"{value.__module__} and {other.__module__} each define {value!r}: "
                    "give one of them another name with name="
                )
