import json
from contextlib import asynccontextmanager
from uuid import uuid4

import aiohttp


class Cancelled(Exception):
    pass


class RestateHandle:
    def __init__(self, adapter, path, invocation):
        self._adapter, self._path, self._invocation = adapter, path, invocation

    async def result(self):
        url = f"{self._adapter.ingress}/restate/invocation/{self._invocation}/attach"
        return await self._adapter.request("GET", url)

    async def signal(self, number):
        await self._adapter.request("POST", f"{self._path}/approve/send", number)

    async def cancel(self):
        url = f"{self._adapter.admin}/invocations/{self._invocation}/cancel"
        await self._adapter.request("PATCH", url)


class RestateAdapter:
    cancelled_errors = (Cancelled,)

    def __init__(self, session, target):
        self._session = session
        self.ingress = f"http://{target.address}"
        self.admin = f"http://{target.admin_address}"

    async def request(self, method, url, argument=None):
        async with self._session.request(method, url, json=argument) as response:
            body = await response.read()
        if response.status == 409 and b"cancel" in body:
            raise Cancelled
        if not response.ok:
            raise RuntimeError(f"{method} {url} gave {response.status}: {body!r}")
        return json.loads(body) if body else None

    async def execute(self, workflow, argument):
        return await self.request("POST", f"{self.ingress}/{workflow}/{uuid4()}/run", argument)

    async def start(self, workflow, argument):
        path = f"{self.ingress}/{workflow}/{uuid4()}"
        accepted = await self.request("POST", f"{path}/run/send", argument)
        return RestateHandle(self, path, accepted["invocationId"])


@asynccontextmanager
async def connect(target):
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        yield RestateAdapter(session, target)
