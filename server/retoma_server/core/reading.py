"""Commands that only read. They pass the version check like any other, so are never stale."""

from dataclasses import dataclass

from retoma.v1.storage_pb2 import Item, RunState
from retoma_server.core.decision import Command, Decision


@dataclass(slots=True)
class Inspect(Command[tuple[RunState, list[Item]]]):
    """A copy of the header, and of the first items that are loaded."""

    most_items: int = 0

    def apply(self, decision: Decision) -> tuple[RunState, list[Item]]:
        items = decision.run.items
        steps = sorted(items)[: self.most_items] if self.most_items else ()
        return (
            RunState.FromString(decision.state.SerializeToString()),
            [Item.FromString(items[step].SerializeToString()) for step in steps],
        )
