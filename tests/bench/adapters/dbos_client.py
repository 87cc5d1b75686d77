from contextlib import asynccontextmanager

from dbos import DBOS, error

from . import dbos_app


class DbosHandle:
    def __init__(self, handle):
        self._handle = handle

    async def result(self):
        return await self._handle.get_result(polling_interval_sec=0.005)

    async def signal(self, number):
        await DBOS.send_async(self._handle.workflow_id, number, "approve")

    async def cancel(self):
        await DBOS.cancel_workflow_async(self._handle.workflow_id, cancel_children=True)


class DbosAdapter:
    cancelled_errors = (error.DBOSAwaitedWorkflowCancelledError,)

    async def execute(self, workflow, argument):
        return await (await self.start(workflow, argument)).result()

    async def start(self, workflow, argument):
        return DbosHandle(await DBOS.start_workflow_async(getattr(dbos_app, workflow), argument))


@asynccontextmanager
async def connect(target):
    DBOS(
        config={
            "name": "bench",
            "system_database_url": target.database_url,
            "sys_db_pool_size": 20,
            "max_executor_threads": 8,
            "enable_otlp": False,
            "log_level": "WARNING",
        }
    )
    DBOS.launch()
    try:
        yield DbosAdapter()
    finally:
        DBOS.destroy()
