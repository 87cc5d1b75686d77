"""Appends to a run's streams, whose chunks commit with its decisions but not in its history."""

from collections.abc import Iterable, Sequence

from retoma._shared.errors import LimitExceeded
from retoma.v1.history_pb2 import Chunk
from retoma.v1.storage_pb2 import Item
from retoma_server.core.decision import Decision

WORKFLOW = "workflow"
# An attempt's item lists the streams that it has emitted to, and must stay small.
MOST_STREAMS_PER_ATTEMPT = 100


def over_limit(
    decision: Decision, chunks: Sequence[Chunk], streams: int = 0
) -> LimitExceeded | None:
    state, limit = decision.state, decision.world.limits.stream_bytes
    if (size := state.stream_bytes + sum(chunk.ByteSize() for chunk in chunks)) > limit:
        return LimitExceeded(
            f"the streams of run {state.id!r} would hold {size:,} bytes, and the limit is "
            f"{limit:,}: emit less, or spread the work over several runs"
        )
    if streams > MOST_STREAMS_PER_ATTEMPT:
        return LimitExceeded(
            f"one attempt emitted to {streams:,} streams, and the limit is "
            f"{MOST_STREAMS_PER_ATTEMPT}: use fewer, and put what tells them apart in the value"
        )
    return None


def source_of(item: Item) -> str:
    """Name the attempt that emits a chunk by its claim, which never repeats within a run."""
    return f"{item.name}#{item.claim}"


def append(decision: Decision, source: str, chunks: Iterable[Chunk], update: int = 0) -> None:
    for chunk in chunks:
        decision.state.stream_bytes += chunk.ByteSize()
        kept = Chunk(stream=chunk.stream, value=chunk.value, source=source)
        kept.update = update or chunk.update
        _add(decision, kept)


def reset(decision: Decision, item: Item) -> None:
    """Withdraw what the item's attempt has emitted. The caller stores or drops the item."""
    add_resets(decision, _resets_of(item))
    item.ClearField("streams")
    item.emitted = 0


def note_cut_off(decision: Decision, item: Item) -> None:
    """Let what a stopped attempt has emitted stand, and tell a retry how to withdraw it."""
    if item.streams:
        decision.record().cut_off[item.step].chunks.extend(_resets_of(item))


def add_resets(decision: Decision, resets: Iterable[Chunk]) -> None:
    for chunk in resets:
        _add(decision, Chunk.FromString(chunk.SerializeToString()))


def _resets_of(item: Item) -> list[Chunk]:
    source = source_of(item)
    return [Chunk(stream=it, source=source, reset=True, update=item.update) for it in item.streams]


def _add(decision: Decision, chunk: Chunk) -> None:
    decision.run.change().chunks.append(chunk)
    chunk.offset = decision.state.chunks = decision.state.chunks + 1
