"""Lets a hanging activity tell the client what it sees, without going through the system."""

import asyncio
import socket
import time
from collections import defaultdict
from contextlib import asynccontextmanager

HANG_SECONDS = 120


async def hang(leaf: str) -> None:
    tell(leaf, "started")
    try:
        await asyncio.sleep(HANG_SECONDS)
    except asyncio.CancelledError:
        tell(leaf, "cancelled")
        raise


def tell(leaf, event):
    message = f"{leaf} {event} {time.time()}".encode()
    port = int(leaf.partition(":")[0])
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        sender.sendto(message, ("127.0.0.1", port))


class Probe(asyncio.DatagramProtocol):
    def __init__(self):
        self._times = defaultdict(asyncio.Queue)

    def connection_made(self, transport):
        self._port = transport.get_extra_info("sockname")[1]

    def datagram_received(self, data, addr):
        leaf, event, when = data.decode().split()
        self._times[leaf, event].put_nowait(float(when))

    def leaf(self, number):
        """The argument that makes `hang` report here."""
        return f"{self._port}:{number}"

    async def time_of(self, leaf, event):
        return await self._times[leaf, event].get()


@asynccontextmanager
async def listen():
    loop = asyncio.get_running_loop()
    transport, probe = await loop.create_datagram_endpoint(Probe, local_addr=("127.0.0.1", 0))
    try:
        yield probe
    finally:
        transport.close()
