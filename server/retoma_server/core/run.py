"""Defines a run as a server holds it in memory, and the changes that wait for a commit."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from heapq import heapify, heappop, heappush
from math import inf
from typing import NamedTuple

from retoma._shared.protocol import is_closed
from retoma.v1.history_pb2 import (
    REASON_DEADLINE,
    Chunk,
    Event,
    Record,
    Start,
)
from retoma.v1.storage_pb2 import Item, Message, RunState, StoredReply
from retoma_server.core.permits import PermitChanges, is_limited
from retoma_server.core.spending import Spending

# The server's own items. All items below 1 are loaded with the header.
TURN = 0
DEADLINE = -1
CLEANUP = -2
ABANDON = -3
WAITS = -4
FIRST_ATTACHMENT = -16
# Updates count down from here, out of the way of attached callers.
UPDATES = -(2**62 + 2**16)
# Requests for more of a budget lie below this, each at a hash of its budget.
BUDGET_REQUESTS = -(2**62 + 2**61)

# An activity's input up to this size is loaded and cached with its item.
SMALL_INPUT = 4096
# An activation carries at most this much of the inbox, and a load reads at least as much.
PAGE_SIZE = 500
PAGE_BYTES = 4 * 1024 * 1024


@dataclass(slots=True)
class Wanted:
    """Names the rows to load beside a run's header."""

    steps: set[int] = field(default_factory=set)
    dedupe_keys: set[str] = field(default_factory=set)
    whole: bool = False

    def add(self, other: "Wanted") -> None:
        self.steps |= other.steps
        self.dedupe_keys |= other.dedupe_keys
        self.whole |= other.whole


class NotLoaded(Exception):
    """A decision needs rows that are not in memory. The half-changed run must be thrown away."""

    def __init__(self, wanted: Wanted) -> None:
        self.wanted = wanted


class Listing(NamedTuple):
    """Holds what an open approval is found by, or a decision with its `DecisionRecord`."""

    at: float
    due: float | None
    step: int | None
    # Who may see it; anybody if empty.
    people: list[str]
    body: bytes | None = None


class Changes:
    """Collects what the next commit must write."""

    __slots__ = (
        "added",
        "chunks",
        "consumed_after",
        "dedupe_keys",
        "dropped",
        "fresh_inputs",
        "generations",
        "hooks",
        "inputs",
        "items",
        "lanes",
        "listing",
        "messages",
        "permits",
        "reactions",
        "records",
        "relabelled",
        "replies",
        "source",
        "spending",
        "step_inputs",
        "stored_until",
    )

    def __init__(self, state: RunState) -> None:
        self.records: list[Record] = []
        self.items: dict[int, Item] = {}
        # The lanes in which items were put. One may have been taken out again since.
        self.lanes: set[str] = set()
        # Steps that have no row yet.
        self.added: set[int] = set()
        self.dropped: set[int] = set()
        # Steps whose input has no row yet.
        self.fresh_inputs: set[int] = set()
        self.inputs: list[Event] = []
        # The inbox rows that exist: those after `consumed_after`, up to `stored_until`.
        self.consumed_after = state.consumed
        self.stored_until = state.accepted
        self.messages: list[tuple[int, Message]] = []
        self.dedupe_keys: list[str] = []
        # By token: the step, and how the hook ended unless it is open.
        self.hooks: dict[str, tuple[int, str | None]] = {}
        self.generations: list[int] = []
        self.chunks: list[Chunk] = []
        # By the first record of their history and their step: the base, and a `StepInput`.
        self.step_inputs: dict[tuple[int, int], tuple[int, bytes]] = {}
        # By the number of their update.
        self.replies: dict[int, StoredReply] = {}
        self.permits: PermitChanges | None = None
        # By id: approvals and decisions to store, or with None to take off the list.
        self.listing: dict[bytes, Listing | None] | None = None
        self.spending: Spending | None = None
        # Labels to set, or with None to remove.
        self.relabelled: dict[str, str | None] | None = None
        # For a new run: the run that it comes from, and that one's version if it takes its id.
        self.source: tuple[bytes, int] | None = None
        # The reactions that this commit marks as done. It is lost unless all are still pending.
        self.reactions: tuple[bytes, ...] = ()


class Run:
    """Holds a run's header and the rows that were loaded, and records each change to them.

    Asking for a row that may be stored but is not loaded raises `NotLoaded`.
    """

    __slots__ = (
        "_due",
        "_partial",
        "absent",
        "changes",
        "dedupe_keys",
        "due_known_until",
        "inbox",
        "inputs",
        "items",
        "key",
        "labels",
        "start",
        "state",
        "unseen",
        "version",
    )

    def __init__(self, key: bytes, state: RunState, version: int = 0) -> None:
        self.key = key
        self.state = state
        # Zero until the run is stored.
        self.version = version
        self.items: dict[int, Item] = {}
        self.absent: set[int] = set()
        self.inputs: dict[int, bytes] = {}
        self.inbox: dict[int, Event] = {}
        self.dedupe_keys: set[str] = set()
        self.unseen: set[str] = set()
        # Every item that is due by then is in `items`.
        self.due_known_until = inf
        # Known only to the server that stored them, until the first turn and the first commit.
        self.start: Start | None = None
        self.labels: dict[str, str] | None = None
        self.changes: Changes | None = None
        self._due: list[tuple[float, int]] = []
        # Some of its items are not loaded.
        self._partial = False

    @property
    def closed(self) -> bool:
        return is_closed(self.state.status)

    @property
    def is_replaced(self) -> bool:
        """Return whether a restart has taken over the run's id, and with it its lasting keys."""
        return self.version < 0

    @property
    def settled(self) -> bool:
        """Return whether callers can be told the outcome.

        They hear of a deadline before cleanup.
        """
        state = self.state
        return is_closed(state.status) or (
            bool(state.cancel_stage) and state.cancel.reason == REASON_DEADLINE
        )

    def change(self) -> Changes:
        """Return the pending changes. Call this before changing anything, the header included."""
        if self.changes is None:
            self.changes = Changes(self.state)
        return self.changes

    @property
    def permits(self) -> PermitChanges:
        """Return the pending changes to limits."""
        changes = self.change()
        if changes.permits is None:
            changes.permits = PermitChanges(self.key, self.state.namespace)
        return changes.permits

    @property
    def spending(self) -> Spending:
        """Return the pending changes to usage and budgets."""
        changes = self.change()
        if changes.spending is None:
            changes.spending = Spending(self.key, self.state)
        return changes.spending

    @property
    def listing(self) -> dict[bytes, Listing | None]:
        """Return the pending changes to approvals and decisions."""
        changes = self.change()
        if changes.listing is None:
            changes.listing = {}
        return changes.listing

    def committed(self, version: int) -> None:
        changes, self.changes = self.changes, None
        self.version = version
        self.labels = None
        if changes is not None and self.inputs:
            for step in changes.items:
                if len(self.inputs.get(step, b"")) > SMALL_INPUT:
                    del self.inputs[step]

    # Items

    def load_items(self, items: Iterable[Item], due_known_until: float) -> None:
        self.items = {item.step: item for item in items}
        self._partial = len(self.items) < self.state.item_count
        if self._partial:
            self.due_known_until = due_known_until
        self._index_due()

    def item(self, step: int) -> Item | None:
        item = self.items.get(step)
        if item is None and step > 0 and step not in self.absent and self._partial:
            raise NotLoaded(Wanted(steps={step}))
        return item

    def all_items(self) -> list[Item]:
        if self._partial:
            raise NotLoaded(Wanted(whole=True))
        return [self.items[step] for step in sorted(self.items)]

    def lacks(self, wanted: Callable[[], Wanted]) -> bool:
        """Return whether rows that an operation is known to need are missing."""
        if not self._partial and len(self.dedupe_keys) == self.state.receipt_count:
            return False
        rows = wanted()
        steps = {step for step in rows.steps if step > 0 and step not in self.items} - self.absent
        dedupe_keys = rows.dedupe_keys - self.dedupe_keys - self.unseen
        return (self._partial and (rows.whole or bool(steps))) or (
            bool(dedupe_keys) and len(self.dedupe_keys) < self.state.receipt_count
        )

    def input_of(self, step: int) -> bytes:
        if step not in self.inputs:
            raise NotLoaded(Wanted(steps={step}))
        return self.inputs[step]

    def set_input(self, step: int, arguments: bytes) -> None:
        self.inputs[step] = arguments
        self.change().fresh_inputs.add(step)

    def put(self, item: Item) -> None:
        """Store a new item, or the changes made to one."""
        changes = self.changes or self.change()
        step = item.step
        if step not in self.items:
            self.state.item_count += 1
            if step in changes.dropped:
                changes.dropped.remove(step)
            else:
                changes.added.add(step)
        self.items[step] = changes.items[step] = item
        if lane := item.lane:
            changes.lanes.add(lane)
        if due := item.due:
            heappush(self._due, (due, step))
            if len(self._due) > 2 * len(self.items) + 16:
                self._index_due()

    def drop(self, step: int) -> None:
        if (item := self.items.pop(step, None)) is None:
            return
        changes = self.change()
        if step > 0 and is_limited(item):
            self.permits.release(item)
        if item.HasField("account"):
            self.spending.close(item)
        elif step < BUDGET_REQUESTS:
            self.spending.change(item.asks_for).asks = False
        self.state.item_count -= 1
        self.inputs.pop(step, None)
        changes.items.pop(step, None)
        if step in changes.added:
            changes.added.remove(step)
        else:
            changes.dropped.add(step)
        if self._partial:
            self.absent.add(step)

    def pop_due(self, now: float) -> Item | None:
        """Take the earliest item that is due, if any.

        Of two due together, the older comes first.
        """
        if now > self.due_known_until and self._partial:
            raise NotLoaded(Wanted())
        while self._due and self._due[0][0] <= now:
            due, step = heappop(self._due)
            item = self.items.get(step)
            if item is not None and item.due == due:
                return item
        return None

    def _index_due(self) -> None:
        self._due = [(item.due, step) for step, item in self.items.items() if item.due]
        heapify(self._due)

    # Inbox

    def enqueue(self, event: Event) -> None:
        changes = self.change()
        state = self.state
        event.number = state.accepted = state.accepted + 1
        state.inbox_bytes += event.ByteSize()
        self.inbox[event.number] = event
        changes.inputs.append(event)

    def dequeue(self) -> Event:
        self.change()
        state = self.state
        event = self.inbox.pop(state.consumed + 1, None)
        if event is None:
            raise NotLoaded(Wanted())
        state.consumed += 1
        state.inbox_bytes -= event.ByteSize()
        return event

    def drain_inbox(self) -> list[Event]:
        waiting = self.state.accepted - self.state.consumed
        if len(self.inbox) < waiting:
            raise NotLoaded(Wanted(whole=True))
        return [self.dequeue() for _ in range(waiting)]

    def inbox_page(self) -> list[Event]:
        """Return as much of the inbox's head as is loaded and fits one activation."""
        page: list[Event] = []
        size = 0
        number = self.state.consumed + 1
        while size < PAGE_BYTES and len(page) < PAGE_SIZE and number in self.inbox:
            page.append(self.inbox[number])
            size += page[-1].ByteSize()
            number += 1
        return page

    # Dedupe keys

    def has_seen(self, key: str) -> bool:
        if key in self.dedupe_keys:
            return True
        if key not in self.unseen and len(self.dedupe_keys) < self.state.receipt_count:
            raise NotLoaded(Wanted(dedupe_keys={key}))
        return False

    def remember(self, key: str) -> None:
        self.change().dedupe_keys.append(key)
        self.dedupe_keys.add(key)
        self.state.receipt_count += 1

    def remember_unseen(self, keys: Iterable[str]) -> None:
        for key in keys:
            if not self.has_seen(key):
                self.remember(key)

    # History and outbox

    def append(self, record: Record) -> None:
        self.change().records.append(record)
        self.state.records += 1

    def send(self, message: Message) -> None:
        changes = self.change()
        self.state.message_count += 1
        changes.messages.append((self.state.message_count, message))
