"""A name server on loopback, through which the SDK finds a host that a test moves."""

import asyncio
import os
import socket
import struct
from contextlib import asynccontextmanager, closing
from unittest.mock import patch

NAME = "retoma.test"
_HEADER_BYTES = 12
_TYPE_A = b"\0\1"


class NameServer(asyncio.DatagramProtocol):
    """Says that every name has the one IPv4 address `host`."""

    host = "127.0.0.2"

    def connection_made(self, transport):
        self._transport = transport

    def datagram_received(self, query, sender):
        question = query[_HEADER_BYTES : query.index(0, _HEADER_BYTES) + 5]
        answers = question[-4:-2] == _TYPE_A
        header = query[:2] + struct.pack(">5H", 0x8180, 1, answers, 0, 0)
        answer = struct.pack(">3HIH", 0xC00C, 1, 1, 0, 4) + socket.inet_aton(self.host)
        self._transport.sendto(header + question + answer * answers, sender)


@asynccontextmanager
async def name_server():
    """Yield a `NameServer`, which every channel that this process opens in the block asks."""
    from retoma._client.transport import GrpcTransport  # The benchmark's peers lack Retoma.

    udp, names = await asyncio.get_running_loop().create_datagram_endpoint(
        NameServer, local_addr=("127.0.0.1", 0)
    )
    resolver = f"dns://127.0.0.1:{udp.get_extra_info('sockname')[1]}"
    connect = GrpcTransport._connect

    def connect_by_name(self, address, *more):
        return connect(self, f"{resolver}/{address}", *more)

    with (
        closing(udp),
        patch.object(GrpcTransport, "_connect", connect_by_name),
        patch.dict(os.environ, no_grpc_proxy=NAME),
    ):
        yield names
