"""`healthcheck.py server` or `worker`: exits with 0 if the one in this container is serving."""

import os
import socket
import ssl
import sys
from http.client import HTTPConnection, HTTPSConnection


def check_server() -> None:
    port = int(os.environ.get("RETOMA_HTTP_PORT") or 7467)
    connection = HTTPConnection("127.0.0.1", port, timeout=5)
    if os.environ.get("RETOMA_TLS_CERT"):
        # The certificate names the service and not loopback, and nothing secret is sent.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection = HTTPSConnection("127.0.0.1", port, timeout=5, context=context)
    connection.request("GET", "/readyz")
    if (response := connection.getresponse()).status != 200:
        sys.exit(response.read().decode())


def check_worker() -> None:
    """A worker has no port. It is healthy while the servers say that it holds a lease."""
    import asyncio

    from retoma.v1.history_pb2 import Empty
    from retoma_server.cli.connecting import Connect

    connect = Connect(
        address=os.environ.get("RETOMA_ADDRESS", ""), tls=os.environ.get("RETOMA_TLS")
    )
    workers = asyncio.run(connect.call("Queues", Empty())).workers
    if not any(worker.id.startswith(f"{socket.gethostname()}-") for worker in workers):
        sys.exit("no worker on this host holds a lease")


if __name__ == "__main__":
    check = {"server": check_server, "worker": check_worker}.get(sys.argv[-1])
    if check is None:
        sys.exit(__doc__)
    try:
        check()
    except Exception as error:
        sys.exit(str(error))
