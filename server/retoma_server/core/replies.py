"""Keeps the item of each open update, and stores its reply when it ends."""

from retoma.v1 import history_pb2 as history
from retoma.v1.history_pb2 import Event, Failure, Payload, ReplyStatus
from retoma.v1.run_service_pb2 import ReplyDescription
from retoma.v1.storage_pb2 import ITEM_KIND_UPDATE, UPDATE_STAGE_BEGUN, Item, StoredReply
from retoma_server.core import repeats
from retoma_server.core.decision import Decision
from retoma_server.core.run import UPDATES, Run


def dedupe_key_of(key: str) -> str:
    """Return what a run knows an update's key by. It stays with the id when that is restarted."""
    return repeats.lasting(f"u:{key}")


def item_of(run: Run, number: int) -> Item | None:
    """Return an update's item, unless the update has ended."""
    return run.items.get(UPDATES - number)


def open_items(run: Run) -> list[Item]:
    """Return the items of the updates that have not ended, oldest first."""
    return [run.items[UPDATES - number] for number in run.state.open_updates]


def add(decision: Decision, item: Item) -> None:
    item.step, item.kind, item.since = UPDATES - item.update, ITEM_KIND_UPDATE, decision.now
    decision.run.put(item)
    decision.state.open_updates.append(item.update)


def describe(run_id: str, item: Item) -> StoredReply:
    """Describe an update that has not ended."""
    has_begun = item.stage == UPDATE_STAGE_BEGUN
    status = history.REPLY_STATUS_RUNNING if has_begun else history.REPLY_STATUS_WAITING
    described = ReplyDescription(id=run_id, key=item.key, name=item.name, status=status)
    described.began = has_begun
    return StoredReply(
        described=described, number=item.update, after=item.after, fingerprint=item.fingerprint
    )


def as_told(reply: Event) -> "ReplyStatus.ValueType":
    """Return the status that a caller gets. It is a failure if a result could not be sent."""
    is_unsent = reply.reply_status == history.REPLY_STATUS_COMPLETED and reply.HasField("failure")
    return history.REPLY_STATUS_FAILED if is_unsent else reply.reply_status


def end(
    decision: Decision, item: Item, status: "ReplyStatus.ValueType", outcome: Payload | Failure
) -> None:
    """Store an update's final reply, and drop its item."""
    run, state = decision.run, decision.state
    reply = run.change().replies[item.update] = describe(state.id, item)
    reply.described.status = status
    reply.until = state.chunks if item.stage == UPDATE_STAGE_BEGUN else item.after
    if isinstance(outcome, Failure):
        reply.described.failure.CopyFrom(outcome)
    else:
        reply.described.result.CopyFrom(outcome)
    run.drop(item.step)
    state.open_updates.remove(item.update)


def give_up(decision: Decision, item: Item, status: "ReplyStatus.ValueType", why: str) -> None:
    """End an update without word from its handler, and say whether that had begun."""
    fate = "was cut off" if item.stage == UPDATE_STAGE_BEGUN else "was never handled"
    end(decision, item, status, Failure(message=f"update {item.name!r} {fate}: {why}"))
