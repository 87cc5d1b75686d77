"""`Client` and `Run` for code without an event loop. `make proto` writes their types, sync.pyi."""

import functools

from retoma._client.blocking import Twin
from retoma._client.client import Client
from retoma._client.run import Run


class SyncRun(Twin, of=Run):
    """A `Run` whose methods block. Made by a `SyncClient`."""

    def __repr__(self):
        return f"<SyncRun {self.id}>"


class SyncClient(Twin, of=Client):
    """A `Client` whose methods block, for Django, Flask and scripts. Threads may share one."""

    @functools.wraps(Client.__init__)
    def __init__(self, *args, **kwargs):
        self._inner = Client(*args, **kwargs)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
