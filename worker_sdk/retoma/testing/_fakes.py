"""Puts fakes in the place of a worker's activities, workflows and resources."""

import copy
import inspect
from typing import Any

from retoma._authoring.activities import Activity, is_async
from retoma._authoring.resources import Resource, resource
from retoma._authoring.workflows import Workflow
from retoma._shared.errors import InvalidArgument
from retoma._worker.registry import Registry


def check_replaceable(real: object) -> object:
    if not isinstance(real, Activity | Workflow | Resource):
        raise InvalidArgument(
            f"{real!r:.100} cannot be replaced: the keys of replace= are functions marked with "
            "@activity, @workflow or @resource"
        )
    return real


def install(registry: Registry, real: Any, fake: Any) -> None:
    """Register a fake with the real one's name, types and options. The real one is untouched."""
    if isinstance(real, Resource):
        stand_in = _StandIn(real, fake if isinstance(fake, Resource) else resource(fake))
        registry.resources[registry.resources.index(real)] = stand_in
        return
    fn = fake.fn if isinstance(fake, Activity | Workflow) else fake
    if not callable(fn):
        raise InvalidArgument(
            f"the fake for {real!r} is {fake!r:.100}: give a function, such as `lambda *args: 42`"
        )
    twin = copy.copy(real)
    if isinstance(twin, Activity):
        twin.fn, twin._is_async = fn, is_async(fn)
        twin._is_method, twin._receiver = False, None
        registry.activities[real.name] = twin
        return

    async def run(*args: Any, **kwargs: Any) -> Any:
        value = fn(*args, **kwargs)
        return await value if inspect.isawaitable(value) else value

    twin.fn = run
    registry.workflows[real.name] = twin


class _StandIn(Resource[Any]):
    """Opens the fake, and equals the real one, by which activities look it up."""

    def __init__(self, real: Resource[Any], fake: Resource[Any]) -> None:
        self.name, self._open, self._real = real.name, fake._open, real

    def __hash__(self) -> int:
        return hash(self._real)

    def __eq__(self, other: object) -> bool:
        return other is self._real
