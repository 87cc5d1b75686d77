"""What a run's code knows of the worker that it runs on."""

from collections.abc import Mapping
from typing import Any, Protocol


class Served(Protocol):
    """A worker's workflows and activities, by name."""

    @property
    def workflows(self) -> Mapping[str, Any]: ...

    @property
    def activities(self) -> Mapping[str, Any]: ...

    @property
    def queue(self) -> str:
        """The one queue on which it serves them all, if it was given one."""
