"""Defines what the engine asks of a store, which keeps and finds but holds no rules."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from google.protobuf.message import DecodeError

from retoma.v1.history_pb2 import Event, Record
from retoma.v1.run_service_pb2 import ListRequest
from retoma.v1.storage_pb2 import Item, Message, RunState
from retoma_server.core.run import Run, Wanted
from retoma_server.store.approvals import ApprovalStore
from retoma_server.store.bulks import BulkStore
from retoma_server.store.events import EventStore
from retoma_server.store.listing import Listed
from retoma_server.store.overview import OverviewStore
from retoma_server.store.permits import PermitStore
from retoma_server.store.query_relay import QueryRelayStore
from retoma_server.store.reactions import ReactionStore
from retoma_server.store.replies import ReplyStore
from retoma_server.store.retention import RetentionStore
from retoma_server.store.schedules import ScheduleStore
from retoma_server.store.stats import StatsStore
from retoma_server.store.streams import StreamStore
from retoma_server.store.tokens import TokenStore
from retoma_server.store.trees import TreeStore
from retoma_server.store.usage import UsageStore
from retoma_server.store.webhooks import WebhookStore

# Beyond these, a run's steps are loaded only when they are due or asked for.
FEW_ITEMS = 200
HISTORY_PAGE_BYTES = 4 * 1024 * 1024
SHORT_RECORD = 8192


@dataclass(slots=True)
class Committed:
    """Reports the time of a commit, and which of its runs were not written."""

    now: float
    # Runs of which nothing was written, because their version had moved or their id is in use.
    lost: set[bytes] = field(default_factory=set)
    # For some of those: the hook tokens that other runs own, each with its owner's id.
    taken: dict[bytes, dict[str, str]] = field(default_factory=dict)
    # For some others: the keys of the limits and budgets that had no room for them.
    refused: dict[bytes, set[str]] = field(default_factory=dict)
    # It woke a key at which attempts wait.
    woke: bool = False


@dataclass(slots=True)
class Loaded:
    """Holds one run's rows, as of one moment."""

    version: int
    header: bytes
    items: dict[int, bytes] = field(default_factory=dict)
    inputs: dict[int, bytes] = field(default_factory=dict)
    inbox: dict[int, bytes] = field(default_factory=dict)
    outbox: dict[int, bytes] = field(default_factory=dict)
    dedupe_keys: set[str] = field(default_factory=set)
    # That of a run which has had no turn, if it has been read.
    first_record: bytes = b""

    def as_run(self, key: bytes, wanted: Wanted, due_before: float) -> Run:
        run = Run(key, RunState.FromString(self.header), self.version)
        run.load_items(map(Item.FromString, self.items.values()), due_before)
        run.absent = wanted.steps - self.items.keys()
        run.inputs = self.inputs
        run.inbox = {number: Event.FromString(body) for number, body in self.inbox.items()}
        run.dedupe_keys, run.unseen = self.dedupe_keys, wanted.dedupe_keys - self.dedupe_keys
        if self.first_record:
            with suppress(DecodeError, IndexError):  # such a run can still be terminated
                run.start = Record.FromString(self.first_record).events[0].start
        return run

    def messages(self) -> list[tuple[int, Message]]:
        return [(number, Message.FromString(body)) for number, body in sorted(self.outbox.items())]


class Found(NamedTuple):
    """Gives the key and the workflow of the run that has an id."""

    key: bytes
    workflow: str


class ShortHistory(NamedTuple):
    """Asks for the records of a run in this namespace from `start` up to `end`."""

    run: bytes
    namespace: str
    start: int
    end: int


class Ending(NamedTuple):
    """Holds the header and the last record of a run that has ended."""

    run: bytes
    header: bytes
    record: bytes


class Queued(NamedTuple):
    """Names an item that waits in a lane."""

    lane: str
    run: bytes
    step: int
    since: float


class Holding(NamedTuple):
    """Names an item that a worker or a server holds."""

    run: bytes
    step: int
    claim: int
    since: float


class Member(NamedTuple):
    """Describes the lease of a worker or a server."""

    id: str
    # None for a server.
    namespace: str | None
    joined_at: float
    expires_at: float
    ended: bool
    graceful: bool


class Hook(NamedTuple):
    """Names the run and the step that own a hook's token, or owned it last."""

    run: bytes
    step: int
    # How it ended, as the end of a sentence; None while it is open.
    ending: str | None


class RunStore(Protocol):
    """Commits and loads runs, and finds their items, hooks and outbox messages."""

    async def commit(self, runs: Sequence[Run], version: int) -> Committed:
        """Write each run's changes under `version`, if the stored version is still the run's.

        A run with version zero is inserted, and one with no changes is only checked.
        """

    async def load(self, wanted: Mapping[bytes, Wanted], due_before: float) -> dict[bytes, Loaded]:
        """Read each run's header, outbox, inbox head, first and due items, and the rows wanted."""

    async def find(self, namespace: str, run_id: str) -> Found | None: ...

    async def get(self, key: bytes) -> Listed | None: ...

    async def get_many(self, keys: Collection[bytes]) -> dict[bytes, Listed]: ...

    async def search(
        self, namespace: str, request: ListRequest, parent: bytes | None, before: bytes, limit: int
    ) -> list[Listed]:
        """List matching runs whose key is below `before`, newest first.

        A run whose id has been taken over is listed only among its parent's children.
        """

    async def history(self, key: bytes, start: int, end: int) -> list[bytes]:
        """Read records from `start` up to `end`, or as many as fit a page, but at least one."""

    async def short_histories(self, wanted: Sequence[ShortHistory]) -> list[list[bytes]]:
        """Read each span. It is empty if a record is missing, or is over `SHORT_RECORD` bytes."""

    async def input_chain(
        self, key: bytes, history: int, step: int, known: Collection[int]
    ) -> list[bytes]:
        """Read a step's `StepInput` and those that it builds on, oldest first.

        The chain stops short of a step that is in `known`.
        """

    async def unsettled(self, keys: Collection[bytes]) -> set[bytes]: ...

    async def short_endings(self, keys: Collection[bytes]) -> list[Ending]:
        """Read the runs that have ended, less those with a part over `SHORT_RECORD` bytes."""

    async def blocked(self, namespace: str, workflows: Collection[str]) -> list[bytes]: ...

    async def hook(self, namespace: str, token: str) -> Hook | None: ...

    async def queued(
        self, lanes: Sequence[tuple[str, float, int]], reserve_for: float
    ) -> list[Queued]:
        """Reserve and return the oldest unreserved items for each (lane, earliest since, count)."""

    async def due(self, after: float, before: float, limit: int) -> list[tuple[float, bytes, int]]:
        """List the earliest (due, run, step) in that span."""

    async def held_by(self, member: str) -> list[Holding]: ...

    async def undelivered(self, sent_before: float) -> list[tuple[bytes, int, bytes]]:
        """Read some outboxes that have a message that old, as ordered (run, number, body)."""

    async def delivered(self, messages: Iterable[tuple[bytes, int]]) -> None: ...


class MemberStore(Protocol):
    """Keeps the leases of workers and servers, and the definitions that workers register."""

    async def join(self, member: str, lease: float, namespace: str, info: bytes) -> bool:
        """Begin a worker's lease. Returns False if that id has had one which ended."""

    async def renew(self, member: str, namespace: str, lease: float) -> bool: ...

    async def leave(self, member: str, *, graceful: bool) -> None: ...

    async def heartbeat(
        self, server: str, lease: float, *, reap: bool
    ) -> tuple[float, bool, list[Member]]:
        """Renew a server's lease and, with `reap`, end those that have expired.

        Returns the time, whether the server's own lease had ended, and all members.
        """

    async def forget(self, members: Collection[str]) -> None: ...

    async def infos(self, members: Collection[str]) -> dict[str, bytes]: ...

    async def define(
        self,
        namespace: str,
        definitions: Mapping[tuple[str, str], bytes],
        triggers: Mapping[tuple[str, str], int] = {},
    ) -> None:
        """Store what a worker registered, by (kind, name), and the digests of any triggers."""

    async def definitions(self) -> list[tuple[str, str, str, bytes]]:
        """List the (namespace, kind, name, body) of everything ever registered."""


class Store(Protocol):
    """Gathers the parts of a store, and carries hints between the servers that share it."""

    @property
    def runs(self) -> RunStore: ...

    @property
    def members(self) -> MemberStore: ...

    @property
    def stats(self) -> StatsStore: ...

    @property
    def trees(self) -> TreeStore: ...

    @property
    def overview(self) -> OverviewStore: ...

    @property
    def streams(self) -> StreamStore: ...

    @property
    def replies(self) -> ReplyStore: ...

    @property
    def tokens(self) -> TokenStore: ...

    @property
    def retention(self) -> RetentionStore: ...

    @property
    def events(self) -> EventStore: ...

    @property
    def reactions(self) -> ReactionStore: ...

    @property
    def webhooks(self) -> WebhookStore: ...

    @property
    def permits(self) -> PermitStore: ...

    @property
    def approvals(self) -> ApprovalStore: ...

    @property
    def usage(self) -> UsageStore: ...

    @property
    def query_relay(self) -> QueryRelayStore: ...

    @property
    def schedules(self) -> ScheduleStore: ...

    @property
    def bulks(self) -> BulkStore: ...

    async def notify(self, hint: bytes) -> None:
        """Send a hint of at most 5,000 bytes to the servers that are listening."""

    async def listen(self, on_hint: Callable[[bytes], None]) -> bool:
        """Listen for hints, if not doing so already. Returns False if they cannot be heard now."""

    async def close(self) -> None: ...
