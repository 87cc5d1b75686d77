"""Defines the flags by which a command finds its server."""

from dataclasses import dataclass, field
from typing import Any

from cyclopts import Group, Parameter

from retoma._client.client import Client, tls_setting
from retoma._client.transport import DEFAULT_ADDRESS
from retoma._shared.durations import Duration


@Parameter(name="*", group=Group("Connection", sort_key=10))
@dataclass(frozen=True, kw_only=True)
class Connect:
    """Says how to reach the server. A command takes it as `connect: Connect = LOCAL`.

    Parameters
    ----------
    address
        The server's HOST:PORT, or several with commas between.
    token
        An API token. RETOMA_TOKEN keeps it out of the process list.
    namespace
        The namespace to work in.
    tls
        `true` to use TLS with the system's roots, or a PEM file with the roots to trust.
    patience
        How long to keep trying a server that cannot be reached: 2s, or 10s as a worker starts.
    """

    address: str = DEFAULT_ADDRESS
    token: str | None = field(default=None, repr=False)
    namespace: str | None = None
    tls: str | None = None
    patience: str | None = None

    def client(self, usual_patience: Duration = 2) -> Client:
        return Client(
            self.address,
            token=self.token,
            namespace=self.namespace,
            tls=tls_setting(self.tls or ""),
            patience=self.patience or usual_patience,
        )

    async def call(self, method: str, request: Any) -> Any:
        """Connect and make one call, for a command that needs no more."""
        async with self.client() as client:
            return await client._connection.call(method, request)


LOCAL = Connect()
