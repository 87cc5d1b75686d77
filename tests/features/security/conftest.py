import pytest

from retoma_server.api import tokens
from retoma_server.engine.config import Config


class Guarded:
    """A server with authentication, which notices a revocation in half a second."""

    def __init__(self, cluster, server):
        self.cluster, self.server = cluster, server
        self.tokens = server.engine.store.tokens

    async def client(self, role, name=None, namespace="default"):
        secret = await tokens.create(self.tokens, name or role, role, namespace)
        return await self.cluster.connect(self.server, token=secret)

    async def worker(self, *sources, namespace="default"):
        client = await self.client("worker", "fleet", namespace)
        return await self.cluster.worker(*sources, client=client)


@pytest.fixture
async def guarded(cluster):
    return Guarded(cluster, await cluster.server(auth=True, engine=Config(lease=3)))
