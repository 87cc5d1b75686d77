"""Finds the payloads in workers' reports that are over this server's limit."""

from retoma._payloads import wire
from retoma._shared.errors import PayloadTooLarge
from retoma.v1 import history_pb2 as history
from retoma.v1.history_pb2 import Arguments, Payload
from retoma.v1.worker_service_pb2 import Turn

WITH_ARGUMENTS = frozenset({history.KIND_ACTIVITY, history.KIND_CHILD, history.KIND_SEND_SIGNAL})


def too_large(what: str, size: int, limit: int) -> PayloadTooLarge:
    return PayloadTooLarge(
        f"{what} is {size:,} bytes, over the limit of {limit:,}: "
        "store it elsewhere and pass a reference, or raise the server's --max-payload-bytes"
    )


def check(payload: Payload, what: str, limit: int) -> PayloadTooLarge | None:
    size = len(wire.raw_body(payload))
    return too_large(what, size, limit) if size > limit else None


def in_results(turn: Turn, limit: int) -> bool:
    return any(event.claim and check(event.payload, "", limit) for event in turn.record.events)


def in_commands(turn: Turn, run_id: str, limit: int) -> PayloadTooLarge | None:
    for read in turn.record.reads:
        if error := check(read.payload, f"a default in an input of run {run_id!r}", limit):
            return error
    arguments = iter(turn.arguments)
    for event in turn.record.events:
        if event.kind == history.KIND_COMPLETE:
            return check(event.payload, f"the result of run {run_id!r}", limit)
        if event.kind in WITH_ARGUMENTS or event.kind == history.KIND_CONTINUE:
            given = Arguments.FromString(next(arguments))
            for number, value in enumerate([*given.values, *given.defaults], 1):
                what = f"argument {number} of {event.name or 'continue_as_new'}"
                if error := check(value, what, limit):
                    return error
    return None
