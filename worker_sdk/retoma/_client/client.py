"""Defines `Client`, through which applications start, find and schedule runs."""

import os
from typing import Any, Self, TypeVar, overload

from retoma._authoring.workflows import Workflow
from retoma._client.calls.bulks import BulkCalls
from retoma._client.calls.events import EventCalls
from retoma._client.calls.lists import ListCalls
from retoma._client.calls.schedules import ScheduleCalls
from retoma._client.calls.starts import StartCalls
from retoma._client.connection import Connection
from retoma._client.run import Run
from retoma._client.transport import DEFAULT_ADDRESS, GrpcTransport, Tls, Transport
from retoma._shared.durations import Duration, seconds
from retoma._shared.names import check_name

R = TypeVar("R")


class Client(StartCalls, ListCalls, EventCalls, ScheduleCalls, BulkCalls):
    """Talks to a Retoma server. It connects at first use, and reconnects by itself.

    `address` is `HOST:PORT`, or several with commas between. `tls` is True, or the path of a PEM
    file with the roots to trust. The defaults come from `RETOMA_ADDRESS`, `RETOMA_TOKEN`,
    `RETOMA_NAMESPACE` and `RETOMA_TLS`. A call is repeated through an outage for `patience`, and
    then raises `Unavailable`; waiting for a result goes on for ever.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        token: str | None = None,
        namespace: str | None = None,
        tls: Tls = None,
        patience: Duration = 30,
    ) -> None:
        setting = os.environ.get
        transport = GrpcTransport(
            address or setting("RETOMA_ADDRESS") or DEFAULT_ADDRESS,
            setting("RETOMA_TOKEN", "") if token is None else token,
            namespace or setting("RETOMA_NAMESPACE", ""),
            tls_setting(setting("RETOMA_TLS", "")) if tls is None else tls,
        )
        self._connection = Connection(transport, seconds(patience, "patience"))

    @classmethod
    def _over(cls, transport: Transport) -> Self:
        client = cls.__new__(cls)
        client._connection = Connection(transport, 30)
        return client

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Close the connection. Calls in progress fail, as if their caller had hung up."""
        await self._connection.close()

    @overload
    def run(self, id: str) -> Run[Any]: ...
    @overload
    def run(self, id: str, workflow: Workflow[..., R]) -> Run[R]: ...
    def run(self, id: str, workflow: Workflow[..., Any] | None = None) -> Run[Any]:
        """Return a handle on an existing run. With `workflow`, its result has the declared type."""
        codec = None if workflow is None else workflow._signature.result
        return Run(self._connection, check_name(id, "the run's id"), codec)


def tls_setting(text: str) -> Tls:
    """Parse `RETOMA_TLS`, which is a yes, a no, or the path of the roots to trust."""
    if text.lower() in ("", "0", "false", "no", "off"):
        return False
    return text.lower() in ("1", "true", "yes", "on") or text
