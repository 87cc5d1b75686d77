"""Telling the server which signals a run's code waits for, and which it never read."""

from typing import TYPE_CHECKING

from retoma.v1.worker_service_pb2 import Turn

if TYPE_CHECKING:
    from retoma._replay.instance import Instance

Waiting = tuple[str, str, float, str]


class Waits:
    """Remembers what the server was last told, so that a turn reports only a change."""

    def __init__(self, instance: "Instance") -> None:
        self._instance = instance
        self._told: list[Waiting] = []

    def report(self, turn: Turn) -> None:
        """Add to a turn that the code has just taken."""
        if self._instance.ended:
            if unread := self._instance.mailbox.unread():
                turn.unread.extend(unread)
        elif (waits := self._current()) != self._told:
            self._told = waits
            turn.waits.SetInParent()
            for signal, prompt, until, schema in waits:
                turn.waits.waits.add(signal=signal, prompt=prompt, until=until, schema=schema)

    def replayed(self) -> None:
        """Note that a recorded turn has been replayed, whose waits the server has."""
        self._told = self._current()

    def _current(self) -> list[Waiting]:
        instance = self._instance
        mailbox = instance.mailbox
        if not mailbox.receivers and not (instance.conditions and mailbox.handlers):
            return []
        asked = [(each.signal, each.prompt, each.until) for each in mailbox.receivers]
        for _, _, prompt, until in instance.conditions[:1]:
            asked += [(signal, prompt, until) for signal, _ in mailbox.handlers.values()]
        declared = instance.workflow._signals
        return [
            (signal.name, prompt, until, "" if signal.name in declared else signal._schema)
            for signal, prompt, until in asked[:20]
        ]
