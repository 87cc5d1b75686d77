"""Serves the Approvals call, which lists everything that waits for a person."""

import struct
from collections.abc import Iterator
from math import inf, isnan

from retoma._shared.errors import InvalidArgument
from retoma.v1.history_pb2 import Event
from retoma.v1.run_service_pb2 import Approval, ApprovalPage, ApprovalsRequest
from retoma.v1.storage_pb2 import ITEM_KIND_HOOK, Item
from retoma_server.api.caller import Caller
from retoma_server.api.checks import Checks
from retoma_server.api.reading import page_size
from retoma_server.core import lanes, waits
from retoma_server.core.run import Wanted
from retoma_server.engine.catalog import WORKFLOW
from retoma_server.engine.engine import Engine
from retoma_server.store.base import Loaded
from retoma_server.store.listing import Listed
from retoma_server.store.stats import Place

# A place in the lane, and which of that item's waits comes next.
_TOKEN = struct.Struct(">d16sqH")
_BEGINNING = Place(-inf, b"", 0)
# A page may come back short, rather than search on through what its caller may not see.
_MOST_READS = 10
_SMALLEST_READ = 100
_PAGE_BYTES = 2 * 1024 * 1024


class Approvals:
    """Lists open hooks and waits for signals, the oldest first."""

    def __init__(self, engine: Engine, checks: Checks) -> None:
        self._engine = engine
        self._checks = checks

    async def approvals(self, caller: Caller, request: ApprovalsRequest) -> ApprovalPage:
        engine, size = self._engine, page_size(request.page_size, 100)
        start, skip = _position(request.page_token)
        only = None
        if request.run_id:
            run_id = self._checks.name(request.run_id, "the run's id")
            only = (await engine.find(caller.namespace, run_id)).key
        page, room = ApprovalPage(now=engine.clock.now()), _PAGE_BYTES
        lane, read = lanes.asking(caller.namespace), max(size + 1, _SMALLEST_READ)
        for _ in range(_MOST_READS):
            rows = await engine.store.stats.in_lane(lane, start, only, read)
            behind = await self._with_unread_inputs(rows)
            unread = {
                key: waits.Answered(map(Event.FromString, loaded.inbox.values()))
                for key, loaded in behind.items()
            }
            for run, item in rows:
                place = Place(item.since, run.key, item.step)
                if item.waits and run.key in behind:
                    # As of the same moment as the inbox: a turn may have read it meanwhile.
                    item = Item.FromString(behind[run.key].items.get(item.step, b""))
                for index, approval in self._asked(caller, run, item, unread.get(run.key)):
                    if (place == start and index < skip) or 0 < approval.until <= page.now:
                        continue
                    if len(page.approvals) == size or room <= 0:
                        page.next_page_token = _TOKEN.pack(*place, index).hex()
                        return page
                    page.approvals.append(approval)
                    room -= approval.ByteSize()
            if len(rows) < read:
                return page
            start, skip = place._replace(step=place.step + 1), 0
        page.next_page_token = _TOKEN.pack(*start, 0).hex()
        return page

    def _asked(
        self, caller: Caller, run: Listed, item: Item, unread: waits.Answered | None
    ) -> Iterator[tuple[int, Approval]]:
        state, options = run.state, item.options
        common = Approval(
            run_id=state.id, workflow=state.workflow, labels=run.labels, since=item.since
        )
        if item.kind == ITEM_KIND_HOOK:
            if not options.allow or caller.name in options.allow:
                hook = Approval(
                    token=options.token,
                    signal=item.name,
                    prompt=options.prompt,
                    until=item.due,
                    schema=options.schema,
                    allow=options.allow,
                )
                hook.MergeFrom(common)
                if options.HasField("rejection"):
                    hook.rejection.CopyFrom(options.rejection)
                yield 0, hook
            return
        known = self._engine.catalog.get(state.namespace, WORKFLOW, state.workflow)
        for index, wait in enumerate(waits.dated(item)):
            if unread is not None and unread.takes(wait):
                continue
            asked = Approval(
                signal=wait.signal,
                prompt=wait.prompt,
                until=wait.until,
                schema=wait.schema or (known.signals.get(wait.signal, "") if known else ""),
                rejection=wait.rejection if wait.HasField("rejection") else None,
            )
            asked.MergeFrom(common)
            asked.since = wait.since
            yield index, asked

    async def _with_unread_inputs(self, rows: list[tuple[Listed, Item]]) -> dict[bytes, Loaded]:
        """Load the runs whose waits may be answered, which stay stored until the next turn."""
        behind = {
            run.key: Wanted()
            for run, item in rows
            if item.waits and run.state.accepted > run.state.consumed
        }
        return await self._engine.store.runs.load(behind, 0.0) if behind else {}


def _position(token: str) -> tuple[Place, int]:
    if not token:
        return _BEGINNING, 0
    try:
        since, run, step, index = _TOKEN.unpack(bytes.fromhex(token))
        if not isnan(since):
            return Place(since, run, step), index
    except (ValueError, struct.error):
        pass
    raise InvalidArgument("the page token is not one that a listing of approvals returned")
