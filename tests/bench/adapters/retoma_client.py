from contextlib import asynccontextmanager

from retoma import Client, RunCancelled

from . import retoma_app


class RetomaHandle:
    def __init__(self, run):
        self.run = run
        self.result = run.result
        self.cancel = run.cancel

    async def signal(self, number):
        await self.run.signal(retoma_app.approve, number)


class RetomaAdapter:
    cancelled_errors = (RunCancelled,)

    def __init__(self, client):
        self.client = client

    async def execute(self, workflow, argument):
        return await self.client.execute(getattr(retoma_app, workflow), argument)

    async def start(self, workflow, argument):
        return RetomaHandle(await self.client.start(getattr(retoma_app, workflow), argument))


@asynccontextmanager
async def connect(target):
    async with Client(target.address) as client:
        yield RetomaAdapter(client)
