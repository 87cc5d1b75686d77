"""Matches published events with the steps that wait for them.

A wait is committed and then looks for earlier events; an event is committed and then looks for
waits. So of two that commit at the same moment, at least one finds the other.

A wait takes an event straight from its publisher only while no earlier one can be outstanding.
Otherwise it looks back again, which finds stored events in the order of their acceptance.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any, NamedTuple

from retoma._shared.errors import InvalidPayload
from retoma.v1.history_pb2 import KIND_RESULT, Event
from retoma.v1.storage_pb2 import ITEM_KIND_WAIT_EVENT, Item, LookBack, Message
from retoma_server.core import lanes, retry
from retoma_server.core.decision import Decision, Operation
from retoma_server.core.lanes import LaneKind
from retoma_server.core.run import Wanted

MOST_FIELDS = 1000
# No match can name a longer path, and a long name would be copied into every field below it.
_LONGEST_PATH = 1000


class Published(NamedTuple):
    """Holds a stored event, with its id and the time at which it was accepted."""

    id: bytes
    at: float
    event: Event


def fields_in(text: str) -> dict[str, str]:
    """Return each scalar outside lists as canonical JSON, by the dotted path a `match` names."""
    fields: dict[str, str] = {}
    for path, value in _scalars(json.loads(text or "null"), ""):
        if len(fields) == MOST_FIELDS:
            raise InvalidPayload(
                f"the event has more than {MOST_FIELDS:,} fields outside lists, which is the "
                "limit: put its bulk in a list or a string"
            )
        fields[path] = _canonical(value)
    return fields


def terms_of(namespace: str, name: str, fields: Mapping[str, str]) -> list[int]:
    """Hash each field into a term. An event fits a wait if it has all of the wait's terms."""
    return [
        int.from_bytes(_hash(namespace, name, path, value), signed=True)
        for path, value in fields.items()
    ]


def topic_of(namespace: str, name: str) -> str:
    """Return the prefix of the lanes of all waits for one event name."""
    return lanes.prefix(LaneKind.EVENT, _hash(namespace, name).hex())


def lane_of(topic: str, paths: Sequence[str], fields: Mapping[str, str]) -> str | None:
    """Return the lane of the waits that match on `paths` and want these fields' values.

    The paths come before the values, so a publisher can list the few sets of paths in use, and
    then go straight to one lane for each.
    """
    if not all(path in fields for path in paths):
        return None
    values = _hash(*(fields[path] for path in paths)).hex()
    return lanes.of_event(topic, json.dumps(paths), values)


def paths_of(lane: str) -> list[str]:
    return list(json.loads(lanes.shape_of(lane)))


def wait(decision: Decision, command: Event, reached_at: float) -> None:
    if command.HasField("payload"):  # the event that it took before a retry
        decision.enqueue(
            Event(kind=KIND_RESULT, step=command.step, payload=command.payload, actor=command.actor)
        )
        return
    fields = match_of(command.options.match)
    topic = topic_of(decision.state.namespace, command.name)
    item = Item(
        step=command.step,
        kind=ITEM_KIND_WAIT_EVENT,
        name=command.name,
        options=command.options,
        lane=lane_of(topic, sorted(fields), fields) or "",
        since=decision.now,
    )
    if command.HasField("seconds"):
        item.due = item.deadline = reached_at + retry.bounded(command.seconds)
    _look_back(decision, item)


def time_out(decision: Decision, item: Item) -> None:
    """End a wait at its timeout, after one last search for an event.

    An event that was accepted in time wins, even if its publisher's server died then.
    """
    item.due, item.stopping = 0, True
    _look_back(decision, item)


def _look_back(decision: Decision, item: Item) -> None:
    """Store the wait, and ask for the first event that fits it. Earlier searches are outdated."""
    state = decision.state
    item.claim, item.attempt = decision.new_claim(), 0
    decision.run.put(item)
    look = LookBack(
        name=item.name,
        terms=terms_of(state.namespace, item.name, match_of(item.options.match)),
        since=state.created_at,
        until=item.deadline,
        last=item.stopping,
        receipt=_dedupe_prefix(item.lane),
    )
    decision.send(Message(step=item.step, claim=item.claim, look_back=look))


@dataclass(slots=True)
class LookedBack(Operation[None]):
    """Gives a wait the result of its search among the events that are stored already."""

    step: int
    claim: int
    look: LookBack
    found: Published | None

    def wants(self) -> Wanted:
        keys = {self.look.receipt + self.found.id.hex()} if self.found else set()
        return Wanted(steps={self.step}, dedupe_keys=keys)

    def apply(self, decision: Decision) -> None:
        item, look = decision.run.item(self.step), self.look
        if item is None or (_dedupe_prefix(item.lane), item.deadline) != (look.receipt, look.until):
            return
        # What an outdated search found is still the first. That it found nothing proves nothing.
        if self.found is not None and _take(decision, item, self.found):
            return
        if item.claim != self.claim:
            return
        if self.found is not None:
            _look_back(decision, item)
        elif look.last:
            decision.run.drop(item.step)
            decision.enqueue(Event(kind=KIND_RESULT, step=item.step), barrier=True)
        elif not item.attempt:
            item.attempt = 1  # no earlier event fits, so the next one published may be taken
            decision.run.put(item)


@dataclass(slots=True)
class Wake(Operation[bool]):
    """Offers a newly published event to a wait whose lane it fits."""

    step: int
    lane: str
    published: Published
    # An earlier event fits the lane too, and may not have reached this wait yet.
    overtaking: bool = False

    def wants(self) -> Wanted:
        return Wanted(
            steps={self.step}, dedupe_keys={_dedupe_prefix(self.lane) + self.published.id.hex()}
        )

    def apply(self, decision: Decision) -> bool:
        item, at = decision.run.item(self.step), self.published.at
        if item is None or item.lane != self.lane:
            return False
        if at < decision.state.created_at or 0 < item.deadline < at:
            return False
        if decision.run.has_seen(_dedupe_prefix(item.lane) + self.published.id.hex()):
            return False
        if self.overtaking or not item.attempt:
            _look_back(decision, item)  # an earlier event may fit, and goes first
            return True
        return _take(decision, item, self.published)


def _take(decision: Decision, item: Item, published: Published) -> bool:
    """End the wait with this event, and return whether it did.

    An event ends only one of a run's waits for the same match, so that a loop sees it once.
    """
    key = _dedupe_prefix(item.lane) + published.id.hex()
    if decision.run.has_seen(key):
        return False
    decision.run.remember(key)
    decision.run.drop(item.step)
    event = published.event
    decision.enqueue(
        Event(kind=KIND_RESULT, step=item.step, payload=event.payload, actor=event.actor)
    )
    return True


def _dedupe_prefix(lane: str) -> str:
    return f"e:{_hash(lane).hex()}:"


def match_of(match: Mapping[str, str]) -> dict[str, str]:
    """Return a `match` with its values in the form that `fields_in` gives."""
    return {path: _canonical(json.loads(match[path])) for path in sorted(match)}


def _scalars(value: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, inner in value.items() if isinstance(value, dict) else ():
        if len(prefix) + len(name) > _LONGEST_PATH:
            continue
        if isinstance(inner, dict):
            yield from _scalars(inner, f"{prefix}{name}.")
        elif not isinstance(inner, list):
            yield prefix + name, inner


def _canonical(value: Any) -> str:
    return json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value)


def _hash(*parts: str) -> bytes:
    return blake2b(json.dumps(parts).encode(), digest_size=8).digest()
