from contextlib import asynccontextmanager
from uuid import uuid4

from temporalio.client import Client, WorkflowFailureError
from temporalio.exceptions import CancelledError

from .temporal_app import QUEUE


class TemporalHandle:
    def __init__(self, handle):
        self._handle = handle
        self.cancel = handle.cancel

    async def result(self):
        try:
            return await self._handle.result()
        except WorkflowFailureError as error:
            raise error.cause from None

    async def signal(self, number):
        await self._handle.signal("approve", number)


class TemporalAdapter:
    cancelled_errors = (CancelledError,)

    def __init__(self, client):
        self._client = client

    async def execute(self, workflow, argument):
        return await (await self.start(workflow, argument)).result()

    async def start(self, workflow, argument):
        return TemporalHandle(
            await self._client.start_workflow(workflow, argument, id=str(uuid4()), task_queue=QUEUE)
        )


@asynccontextmanager
async def connect(target):
    yield TemporalAdapter(await Client.connect(target.address))
