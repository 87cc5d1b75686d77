"""Keeps and finds runs in Postgres."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from math import inf

import asyncpg

from retoma.v1.history_pb2 import Status
from retoma.v1.run_service_pb2 import ListRequest
from retoma.v1.storage_pb2 import RunState
from retoma_server.core.run import PAGE_BYTES, PAGE_SIZE, SMALL_INPUT, Run, Wanted
from retoma_server.store.base import (
    FEW_ITEMS,
    HISTORY_PAGE_BYTES,
    SHORT_RECORD,
    Committed,
    Ending,
    Found,
    Holding,
    Hook,
    Loaded,
    Queued,
    ShortHistory,
)
from retoma_server.store.encryption.cipher import Cipher
from retoma_server.store.keys import first_key_at
from retoma_server.store.listing import Listed
from retoma_server.store.postgres.database import Database
from retoma_server.store.rows import labels_json, rows_of

# A run's key is made a little before the run is. Searches by time widen the keys by this much.
_KEY_LEAD = 60.0


class PostgresRuns:
    """Implements `RunStore` with named SQL statements."""

    def __init__(self, database: Database) -> None:
        self._fetch = database.fetch
        self._cipher = database.cipher
        self._fetch_fresh = database.fetch_read_committed

    async def commit(self, runs: Sequence[Run], version: int) -> Committed:
        rows = self._cipher.encrypt_rows(rows_of(runs, version))
        every = [table or None for table in rows]
        *tables, permits, touched, links, relabelled = linked = every[:-6]
        if rows.approvals or rows.unlisted:
            [row] = await self._fetch_fresh("commit_listed", *every)
        elif rows.movements or rows.charges:
            [row] = await self._fetch_fresh("commit_metered", *every[:-2])
        elif links or relabelled:
            [row] = await self._fetch_fresh("commit_linked", *linked)
        elif permits or touched:
            [row] = await self._fetch_fresh("commit_limited", *tables, permits, touched)
        else:
            [row] = await self._fetch("commit", *tables, urgent=True)
        lost, taken_run, taken_token, taken_by, now, *limited = row
        committed = Committed(now, set(lost))
        if limited:
            refused_run, refused_key, committed.woke = limited[:3]
            for key, limit in zip(refused_run or (), refused_key or (), strict=True):
                committed.refused.setdefault(key, set()).add(limit)
        for key, token, owner in zip(
            taken_run or (), taken_token or (), taken_by or (), strict=True
        ):
            committed.taken.setdefault(key, {})[token] = owner
        return committed

    async def load(self, wanted: Mapping[bytes, Wanted], due_before: float) -> dict[bytes, Loaded]:
        decrypt = self._cipher.decrypt
        dedupe_keys = {
            (key, form): dedupe_key
            for key, rows in wanted.items()
            for dedupe_key in rows.dedupe_keys
            for form in (dedupe_key, self._cipher.hash_key(dedupe_key))
        }
        rows = await self._fetch(
            "load",
            list(wanted),
            [rows.whole for rows in wanted.values()],
            [key for key, rows in wanted.items() for _ in rows.steps],
            [step for rows in wanted.values() for step in rows.steps],
            [key for key, _ in dedupe_keys],
            [form for _, form in dedupe_keys],
            due_before,
            FEW_ITEMS,
            SMALL_INPUT,
            PAGE_SIZE,
            PAGE_BYTES,
            urgent=True,
        )
        runs: dict[bytes, Loaded] = {}
        for key, part, number, body, given in rows:
            if part == b"h":
                runs[key] = Loaded(number, decrypt(body, key, "runs"))
            elif (run := runs.get(key)) is None:
                continue  # left over from a run that is being deleted
            elif part == b"i":
                run.items[number] = decrypt(body, key, f"items {number}")
                if given is not None:
                    run.inputs[number] = decrypt(given, key, f"input {number}")
            elif part == b"n":
                run.inbox[number] = decrypt(body, key, f"inbox {number}")
            elif part == b"o":
                run.outbox[number] = decrypt(body, key, f"outbox {number}")
            else:
                run.dedupe_keys.add(dedupe_keys[key, body.decode()])
        return runs

    async def find(self, namespace: str, run_id: str) -> Found | None:
        rows = await self._fetch("find_run", namespace, run_id)
        return Found(*rows[0]) if rows else None

    async def get(self, key: bytes) -> Listed | None:
        rows = await self._fetch("get_run", key)
        return listed(self._cipher, rows[0]) if rows else None

    async def get_many(self, keys: Collection[bytes]) -> dict[bytes, Listed]:
        rows = await self._fetch("get_runs", list(keys), urgent=True) if keys else ()
        return {row[0]: listed(self._cipher, row) for row in rows}

    async def search(
        self, namespace: str, request: ListRequest, parent: bytes | None, before: bytes, limit: int
    ) -> list[Listed]:
        statuses = sorted(set(request.statuses) or Status.values())
        if request.created_before:
            before = min(before, first_key_at(request.created_before + _KEY_LEAD))
        common = (
            namespace,
            statuses,
            first_key_at(request.created_after - _KEY_LEAD),
            before,
            request.created_after,
            request.created_before or inf,
            limit,
            request.workflow,
        )
        labels = labels_json(request.labels)
        if parent is not None:
            rows = await self._fetch("runs_by_parent", *common, labels, parent)
        elif request.labels:
            rows = await self._fetch("runs_by_label", *common, labels)
        elif request.workflow:
            rows = await self._fetch("runs_by_workflow", *common)
        else:
            rows = await self._fetch("runs_by_status", *common)
        return [listed(self._cipher, row) for row in rows]

    async def history(self, key: bytes, start: int, end: int) -> list[bytes]:
        rows = await self._fetch("history", key, start, end, HISTORY_PAGE_BYTES)
        return self._records(key, start, (body for (body,) in rows))

    async def short_histories(self, wanted: Sequence[ShortHistory]) -> list[list[bytes]]:
        rows = await self._fetch("short_histories", *zip(*wanted, strict=True), SHORT_RECORD)
        return [
            self._records(it.run, it.start, bodies) if len(bodies) == it.end - it.start else []
            for it, (bodies,) in zip(wanted, rows, strict=True)
        ]

    async def input_chain(
        self, key: bytes, history: int, step: int, known: Collection[int]
    ) -> list[bytes]:
        rows = await self._fetch("input_chain", key, history, step, list(known))
        return [self._cipher.decrypt(body, key, f"step_inputs {history} {n}") for n, body in rows]

    async def unsettled(self, keys: Collection[bytes]) -> set[bytes]:
        return {row[0] for row in await self._fetch("unsettled", list(keys))}

    async def short_endings(self, keys: Collection[bytes]) -> list[Ending]:
        rows = await self._fetch("short_endings", list(keys), SHORT_RECORD, urgent=True)
        return [
            Ending(key, self._cipher.decrypt(header, key, "runs"), *self._records(key, n, [last]))
            for key, header, n, last in rows
        ]

    async def blocked(self, namespace: str, workflows: Collection[str]) -> list[bytes]:
        return [row[0] for row in await self._fetch("blocked", namespace, list(workflows))]

    async def hook(self, namespace: str, token: str) -> Hook | None:
        rows = await self._fetch("hook", namespace, token)
        if not rows:
            return None
        run, step, ending = rows[0]
        return Hook(run, step, ending and self._cipher.decrypt_text(ending, run, f"hooks {step}"))

    async def queued(
        self, lanes: Sequence[tuple[str, float, int]], reserve_for: float
    ) -> list[Queued]:
        rows = await self._fetch("queued", *zip(*lanes, strict=True), reserve_for, urgent=True)
        return [Queued(*row) for row in rows]

    async def due(self, after: float, before: float, limit: int) -> list[tuple[float, bytes, int]]:
        rows = await self._fetch("due", after, before, limit, urgent=True)
        return [(row[0], row[1], row[2]) for row in rows]

    async def held_by(self, member: str) -> list[Holding]:
        return [Holding(*row) for row in await self._fetch("held_by", member)]

    async def undelivered(self, sent_before: float) -> list[tuple[bytes, int, bytes]]:
        return [
            (key, number, self._cipher.decrypt(body, key, f"outbox {number}"))
            for key, number, body in await self._fetch("undelivered", sent_before)
        ]

    async def delivered(self, messages: Iterable[tuple[bytes, int]]) -> None:
        await self._fetch("delivered", *zip(*sorted(messages), strict=True))

    def _records(self, key: bytes, start: int, bodies: Iterable[bytes]) -> list[bytes]:
        return [self._cipher.decrypt(it, key, f"history {n}") for n, it in enumerate(bodies, start)]


def listed(cipher: Cipher, row: asyncpg.Record) -> Listed:
    state = RunState.FromString(cipher.decrypt(row[1], row[0], "runs"))
    return Listed(row[0], state, json.loads(row[2] or "{}"))
