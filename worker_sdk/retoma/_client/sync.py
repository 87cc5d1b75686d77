"""Offers `Client` and its handles to code without an event loop. `make proto` writes sync.pyi."""

import functools

from retoma._client.blocking import Twin
from retoma._client.bulk import Bulk
from retoma._client.client import Client
from retoma._client.replies import Reply
from retoma._client.run import Run
from retoma._client.schedules import Schedule


class SyncRun(Twin, of=Run):
    """Offers the methods of `Run` as blocking calls. A `SyncClient` makes it."""

    def __repr__(self):
        return f"<SyncRun {self.id}>"


class SyncReply(Twin, of=Reply):
    """Offers the methods of `Reply` as blocking calls. A `SyncRun` makes it."""

    def __repr__(self):
        return f"<SyncReply {self.key}>"


class SyncSchedule(Twin, of=Schedule):
    """Offers the methods of `Schedule` as blocking calls. A `SyncClient` makes it."""

    def __repr__(self):
        return f"<SyncSchedule {self.id}>"


class SyncBulk(Twin, of=Bulk):
    """Offers the methods of `Bulk` as blocking calls. A `SyncClient` makes it."""

    def __repr__(self):
        return f"<SyncBulk {self.id}>"


class SyncClient(Twin, of=Client):
    """Offers the methods of `Client` as blocking calls, for Django, Flask and scripts.

    Threads may share one.
    """

    @functools.wraps(Client.__init__)
    def __init__(self, *args, **kwargs):
        self._inner = Client(*args, **kwargs)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
