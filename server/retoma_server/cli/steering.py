"""The commands that talk to runs: signal, resume, publish, query, cancel and terminate."""

from secrets import token_hex
from typing import Annotated

from cyclopts import Parameter

from retoma._client.views import status_of
from retoma.v1 import run_service_pb2 as service
from retoma.v1.history_pb2 import STATUS_COMPLETED
from retoma_server.cli.connecting import LOCAL, Connect
from retoma_server.cli.options import Json, Value
from retoma_server.cli.payloads import print_json, read_payload
from retoma_server.cli.terminal import say

RunId = Annotated[str, Parameter(help="The run's id.")]
Key = Annotated[str, Parameter(help="A repeat with the same key is dropped.", show_default=False)]
Reason = Annotated[str, Parameter(help="Recorded, and shown with the run.", show_default=False)]


async def signal(
    id: RunId, name: str, payload: Value = "true", /, *, key: Key = "", connect: Connect = LOCAL
) -> None:
    """Send a signal to a run. It is kept until the run reads it.

    Parameters
    ----------
    name
        The signal's name.
    """
    request = service.SignalRequest(
        id=id,
        name=name,
        payload=read_payload(payload, "the payload"),
        key=key,
        request_id=token_hex(12),
    )
    await connect.call("Signal", request)
    say(f"Sent signal {name!r} to run {id!r}.")


async def resume(
    hook: str,
    payload: Value = "true",
    /,
    *,
    on_behalf_of: str | None = None,
    json: Json = False,
    connect: Connect = LOCAL,
) -> None:
    """Answer a hook. The first valid answer wins.

    Parameters
    ----------
    hook
        The hook's token, as `retoma approvals` lists it.
    on_behalf_of
        The person for whom you answer. It is recorded, and grants nothing.
    """
    request = service.ResumeRequest(
        token=hook,
        payload=read_payload(payload, "the answer"),
        on_behalf_of=on_behalf_of or "",
        request_id=token_hex(12),
    )
    run_id = (await connect.call("Resume", request)).run_id
    if json:
        print_json({"run_id": run_id})
    else:
        say(f"Answered hook {hook!r} of run {run_id!r}.")


async def publish(
    name: str,
    payload: Value = "true",
    /,
    *,
    key: Key = "",
    json: Json = False,
    connect: Connect = LOCAL,
) -> None:
    """Publish an event, which wakes every run that waits for one like it.

    Parameters
    ----------
    name
        The event's name.
    """
    request = service.PublishRequest(
        name=name, payload=read_payload(payload, "the payload"), key=key, request_id=token_hex(12)
    )
    woken = (await connect.call("Publish", request)).woken
    if json:
        print_json({"woken": woken})
    else:
        say(f"Published {name!r}, which ended {woken:,} wait{'s' * (woken != 1)}.")


async def query(id: RunId, name: str, /, *, json: Json = False, connect: Connect = LOCAL) -> None:
    """Read a run's state through one of its query handlers. The answer is always JSON.

    Parameters
    ----------
    name
        The query's name.
    """
    print_json((await connect.call("Query", service.QueryRequest(id=id, name=name))).result)


async def cancel(id: RunId, /, *, reason: Reason = "", connect: Connect = LOCAL) -> None:
    """Stop a run and all below it, and let its code clean up."""
    await _stop(connect, "Cancel", id, reason, "Cancelled run {!r}. Its code may clean up first.")


async def terminate(id: RunId, /, *, reason: Reason = "", connect: Connect = LOCAL) -> None:
    """End a run at once, without cleanup."""
    await _stop(connect, "Terminate", id, reason, "Terminated run {!r}.")


async def _stop(connect: Connect, method: str, id: str, reason: str, done: str) -> None:
    async with connect.client() as client:
        status = (await client._connection.call("Describe", service.RunRequest(id=id))).run.status
        if status >= STATUS_COMPLETED:
            say(f"Run {id!r} has already ended ({status_of(status)}).")
            return
        await client._connection.call(method, service.CancelRequest(id=id, reason=reason))
    say(done.format(id))
