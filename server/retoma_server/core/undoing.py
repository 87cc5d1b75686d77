"""Refuses a retry that would pass over work which the failed code may have undone.

A failure to which the code responded is part of its past, and stays. But if that very failure later
ends the run, the response may have undone earlier steps, and a person must choose where to go on.
"""

from retoma._shared.errors import InvalidArgument
from retoma._shared.protocol import OUTCOMES
from retoma.v1 import history_pb2 as history
from retoma.v1.storage_pb2 import RunState
from retoma_server.core.failed import Failed


class NeedsStep(InvalidArgument):
    """The code responded to its failure, so a retry must be told where to go on."""


def require_nothing_undone(run_id: str, past: Failed) -> None:
    if later := past.responses():
        more = f" and {len(later) - 1:,} more" if len(later) > 1 else ""
        raise NeedsStep(
            f"run {run_id!r} ran step {later[0].step} ({later[0].name or 'a cancel'}){more} after "
            "its failure, which may have undone earlier work. Name the first step that must be "
            "done again, and it and all later ones run afresh. So does a child among them, unless "
            "you first retry it by itself. If nothing was undone, that is "
            f"step={past.first_cut()}"
        )


def require_no_signal_twice(state: RunState, past: Failed, step: int, keys_from: float) -> None:
    """Refuse to go back over a signal that may have been undone, or would not be recognised."""
    commands = sorted((past.taken | past.issued).items())
    sent = {n: it for n, it in commands if it.kind == history.KIND_SEND_SIGNAL}
    undone = {sent[it.step].run_id for it in past.responses() if it.step in sent}
    afresh = set[str]()
    for event in past.events:
        if event.kind == history.KIND_CHILD_STARTED and event.step >= step:
            command = past.issued.get(event.step)
            if command is not None and not command.options.detached:
                afresh.add(event.run_id)  # it is sent everything again
    failed = {event.step for event in past.events if event.HasField("failure")}
    for number, command in reversed(sent.items()):
        if not step <= number <= past.failed_after or command.run_id in afresh or number in failed:
            continue
        signalled = f"run {state.id!r} signalled run {command.run_id!r} at step {number}"
        if command.run_id in undone:
            raise InvalidArgument(
                f"{signalled}, and again after its failure, which may have undone that. A retry "
                f"does not send a signal twice: to send it again, fork the run at step {step}. "
                f"If nothing was undone, give step={max(number + 1, past.first_cut())}"
            )
        if not state.keys_by_call:
            how = "with the keys of 0.1.0"
        elif number in past.taken and past.taken[number].actor:
            how = f"as a fork of {past.taken[number].actor!r}"
        elif (past.source.started_at or command.at) < keys_from:
            how = "perhaps longer ago than keys are kept"
        else:
            continue
        raise InvalidArgument(
            f"{signalled}, {how}, so this retry might send that twice. To send it again, fork the "
            f"run at step {step}. Otherwise retry it with no step, or with one after {number}"
        )


def settled_children(run_id: str, past: Failed, first_afresh: int) -> set[int]:
    """Return the children that must not go on: the code cancelled them, or learned of their end."""
    ids = {it.run_id: it.step for it in past.events if it.kind in OUTCOMES and it.run_id}
    refused = {it.step for it in past.events if it.kind in OUTCOMES and it.HasField("failure")}
    settled = set()
    for step, command in past.issued.items():
        if step >= first_afresh or (child := ids.get(command.run_id)) is None:
            continue
        if command.kind == history.KIND_SEND_CANCEL:
            settled.add(child)
        elif command.kind == history.KIND_SEND_SIGNAL and step in refused:
            if step in past.causes | past.unanswered | past.unfed:
                continue
            if child in past.causes:
                raise NeedsStep(
                    f"child {command.run_id!r} of run {run_id!r} had failed when it was sent "
                    f"signal {command.name!r}, and would wait for that in vain. To send it again, "
                    f"and run all later steps afresh, give step={step}"
                )
            settled.add(child)
    return settled
