"""A batch of changed runs, as the rows that a store writes."""

import json
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from retoma.v1.storage_pb2 import Chunks
from retoma_server.core.run import Run

Row = tuple[Any, ...]


class Rows(NamedTuple):
    """In the order of the parameters of `retoma.commit`, which name the columns."""

    new: list[Row]
    old: list[Row]
    read: list[Row]
    records: list[Row]
    dropped: list[Row]
    items: list[Row]
    consumed: list[Row]
    inputs: list[Row]
    messages: list[Row]
    receipts: list[Row]
    hooks: list[Row]
    generations: list[Row]
    chunks: list[Row]


def rows_of(runs: Sequence[Run], version: int) -> Rows:
    new: list[Row] = []
    old: list[Row] = []
    read: list[Row] = []
    records: list[Row] = []
    dropped: list[Row] = []
    items: list[Row] = []
    consumed: list[Row] = []
    inputs: list[Row] = []
    messages: list[Row] = []
    receipts: list[Row] = []
    hooks: list[Row] = []
    generations: list[Row] = []
    chunks: list[Row] = []

    # In key order, so that two servers lock the same runs in the same order.
    for run in sorted(runs, key=attrgetter("key")):
        key, state, changes = run.key, run.state, run.changes
        if changes is None:
            read.append((key, run.version))
            continue
        status = state.closed_at or None, state.status, run.settled
        body = state.SerializeToString()
        if run.version:
            old.append((key, run.version, version, *status, state.build or None, body))
        else:
            names = state.namespace, state.id, state.workflow
            labels = json.dumps(run.labels) if run.labels else None
            rest = state.parent or None, labels, body, state.build or None
            new.append((key, version, state.created_at, *status, *names, *rest))
        for number, record in enumerate(changes.records, state.records - len(changes.records)):
            records.append((key, number, record.SerializeToString()))
        for step in changes.dropped:
            dropped.append((key, step))
        for step, item in changes.items.items():
            found_by = item.since, item.due or None, item.lane or None, item.worker or None
            given = run.inputs.get(step) if step in changes.fresh_inputs else None
            items.append((key, step, item.claim, *found_by, item.SerializeToString(), given))
        if state.consumed > changes.consumed_after < changes.stored_until:
            consumed.append((key, changes.consumed_after, state.consumed))
        for event in changes.inputs:
            if event.number > state.consumed:
                inputs.append((key, event.number, event.SerializeToString()))
        for number, message in changes.messages:
            messages.append((key, number, message.SerializeToString()))
        for receipt in changes.receipts:
            receipts.append((key, receipt))
        for token, (step, ending) in changes.hooks.items():
            hooks.append((key, step, state.namespace, token, ending))
        for until in changes.generations:
            generations.append((key, until))
        if changes.chunks:
            chunks.append((key, state.chunks, Chunks(chunks=changes.chunks).SerializeToString()))
    return Rows(
        new,
        old,
        read,
        records,
        dropped,
        items,
        consumed,
        inputs,
        messages,
        receipts,
        hooks,
        generations,
        chunks,
    )
