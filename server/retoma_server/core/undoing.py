"""Refuses a retry that would pass over work which the failed code may have undone.

A failure to which the code responded is part of its past, and stays. But if that very failure later
ends the run, the response may have undone earlier steps, and a person must choose where to go on.
"""

from retoma._shared.errors import InvalidArgument
from retoma._shared.protocol import OUTCOMES
from retoma.v1 import history_pb2 as history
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
