"""Answers queries and checks determinism, both of which use an instance outside its turns."""

from contextvars import Context

from retoma._replay.instance import Instance
from retoma._replay.turns import replay
from retoma._shared.errors import QueryFailed


def answer(instance: Instance, name: str, argument: bytes | None = None) -> bytes:
    if name not in instance.queries:
        known = ", ".join(sorted(instance.queries)) or "none"
        raise QueryFailed(
            f"run {instance.start.id!r} has no handler for query {name!r}; it has: {known}"
        )
    codec, handler = instance.queries[name]
    results: list[bytes | Exception] = []

    def ask() -> None:
        try:
            results.append(codec.encode(handler(argument), f"the answer to query {name!r}"))
        except Exception as error:
            results.append(error)

    instance.loop.call_soon(ask, context=Context())
    instance.loop.drain()
    if isinstance(result := results[0], Exception):
        raise QueryFailed(f"query {name!r} raised {type(result).__name__}: {result}")
    return result


def check_repeatable(instance: Instance) -> None:
    """Run the same code on the same inputs again, at doubling intervals and at its end.

    Raises `WorkflowFault` on any difference.
    """
    turns = instance.turns
    if instance.transcript is None or (turns & (turns - 1) and not instance.ended):
        return
    twin = Instance(instance.workflow, instance.key, instance.start, instance.served)
    try:
        for record in instance.transcript:
            replay(twin, record, strict=True)
    finally:
        twin.close()
