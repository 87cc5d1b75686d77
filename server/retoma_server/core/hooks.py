"""Hooks: one question under a business token, and one answer."""

from collections.abc import Callable
from dataclasses import dataclass

from retoma._errors import PermissionDenied
from retoma.v1.history_pb2 import KIND_RESULT, Event, Payload
from retoma.v1.storage_pb2 import ITEM_KIND_HOOK, Item
from retoma_server.core import lanes, retry, steps
from retoma_server.core.decision import Command, Decision
from retoma_server.core.run import Wanted


def open_hook(decision: Decision, command: Event, reached_at: float) -> None:
    if steps.refuses_name(decision, command.step, command.options.token, "the hook's token"):
        return
    item = Item(
        step=command.step,
        kind=ITEM_KIND_HOOK,
        name=command.name,
        options=command.options,
        lane=lanes.asking(decision.state.namespace),
        since=decision.now,
    )
    if command.HasField("seconds"):
        item.due = reached_at + retry.bounded(command.seconds)
    decision.run.put(item)
    decision.run.change().hooks[command.options.token] = command.step, None


def expire(decision: Decision, item: Item) -> None:
    steps.end_hook(decision, item, "has expired")
    decision.run.drop(item.step)
    decision.enqueue(Event(kind=KIND_RESULT, step=item.step), barrier=True)


@dataclass(slots=True)
class Answer(Command[bool]):
    """False if the hook is no longer open."""

    step: int
    token: str
    payload: Payload
    actor: str
    on_behalf_of: str
    receipt: str
    # Raises if the payload does not fit the given JSON Schema.
    check: Callable[[str], None]
    # When the hook that the sender saw was opened; zero for whichever has the token.
    since: float = 0.0

    def wants(self) -> Wanted:
        return Wanted(steps={self.step}, receipts={self.receipt})

    def apply(self, decision: Decision) -> bool:
        run = decision.run
        if run.has_seen(self.receipt):
            return True
        item = run.item(self.step)
        if item is None or item.kind != ITEM_KIND_HOOK or item.options.token != self.token:
            return False
        if self.since and self.since != item.since:
            return False
        if item.options.allow and self.actor not in item.options.allow:
            raise PermissionDenied(
                f"{self.actor or 'a caller without a token'} may not answer hook {self.token!r}: "
                f"it allows {', '.join(item.options.allow)}"
            )
        self.check(item.options.schema)
        who = self.actor or "a caller without a token"
        if self.on_behalf_of:
            who += f" on behalf of {self.on_behalf_of}"
        steps.end_hook(decision, item, f"was already answered by {who}")
        run.drop(self.step)
        run.remember(self.receipt)
        decision.enqueue(
            Event(
                kind=KIND_RESULT,
                step=self.step,
                payload=self.payload,
                actor=self.actor,
                on_behalf_of=self.on_behalf_of,
            )
        )
        return True
