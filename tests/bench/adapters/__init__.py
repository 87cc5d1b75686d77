"""What a workload may ask of a system.

Each `<engine>_client` module has `connect(target)`, an async context manager that gives an
`Adapter`. Each `<engine>_app` module defines the same workflows, all with one argument:

    three_steps(n)    three sequential steps; returns n + 3
    many_steps(n)     n sequential steps from zero; returns n
    approval(n)       waits up to two days for a number, then takes a step; returns n + number + 1
    timer(due)        sleeps until the Unix time `due`, then takes a step that reads the clock;
                      returns [seconds it had to sleep, that reading]
    parent(leaf)      awaits a child, which awaits a grandchild, whose activity is `probe.hang`
    agent(turns)      gives each step all the replies so far; returns how many saw them all
    document(size)    one step returns a text of that size, and the next returns its length
"""

from dataclasses import dataclass, field
from typing import Any, Protocol


@dataclass
class Target:
    """A running system, as its client process sees it."""

    engine: str
    address: str = ""
    admin_address: str = ""
    database_url: str = ""
    pids: dict[str, int] = field(default_factory=dict)


class Handle(Protocol):
    async def result(self) -> Any: ...

    async def signal(self, number: int) -> None: ...

    async def cancel(self) -> None: ...


class Adapter(Protocol):
    cancelled_errors: tuple[type[BaseException], ...]
    """What `Handle.result` raises for a cancelled run, and for nothing else."""

    async def execute(self, workflow: str, argument: Any) -> Any:
        """Start a run and wait for its result, the quickest way the system offers."""

    async def start(self, workflow: str, argument: Any) -> Handle: ...
