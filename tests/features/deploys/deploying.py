"""Replacing the code that a cluster runs."""

from tests.support.waiting import until_described, until_explained


class Fleet:
    """One worker, whose code can be replaced."""

    def __init__(self, cluster):
        self.cluster, self.client, self._worker = cluster, cluster.client, None

    async def deploy(self, *code, **options):
        await self.stop()
        self._worker = await self.cluster.worker(*code, **options)

    async def stop(self):
        if self._worker is not None:
            await self.cluster.stop(self._worker)
        self._worker = None

    async def waiting(self, *args, signal="go", **options):
        """Start a run, and return it once it waits for the signal."""
        run = await self.client.start(*args, **options)
        await until_explained(run, f"signal {signal!r}")
        return run


async def until_retrying(run):
    """Return the last error of the run's first pending step, once it has one."""
    failing = await until_described(run, lambda it: it.pending and it.pending[0].last_error)
    return failing.pending[0].last_error


async def why_blocked(run):
    """Return the reason once the run is blocked, and fail at once if it ends instead."""
    stopped = await until_described(run, lambda it: it.status != "running")
    assert stopped.status == "blocked", (stopped.status, stopped.result, stopped.error)
    return stopped.reason
