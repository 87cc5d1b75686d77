"""A cancel, a delete or a pause is sent again after it was undone, and must not act again."""

import asyncio

from retoma import RetomaError, Signal, workflow
from retoma.v1.storage_pb2 import ScheduleState
from tests.simulation.stories.story import Story

_ID = "reused"

dismiss = Signal("dismiss")


@workflow(signals=[dismiss])
async def standby() -> None:
    await dismiss.receive()


class Undoing(Story):
    code = (standby,)

    async def play(self):
        await asyncio.gather(self._reuse_id(), self._resume_schedule())

    async def _reuse_id(self):
        witness, how = self.witness, self.dice.choice(["cancel", "terminate"])
        await self.pause(3)
        await self.client.start(standby, id=_ID)
        key = witness.tables.ids["default", _ID]
        stop = await self._do(
            f"the {how} of {_ID}",
            lambda client: getattr(client.run(_ID), how)(),
            lambda: witness.states()[key].HasField("cancel"),
        )
        await self.until(lambda: witness.states()[key].closed_at)
        delete = await self._do(
            f"the delete of {_ID}",
            lambda client: client.run(_ID).delete(),
            lambda: key not in witness.tables.runs,
        )
        run = await self.client.start(standby, id=_ID)
        await stop.repeat()
        await delete.repeat()
        try:
            await run.signal(dismiss)
            await run.result()
        except RetomaError as error:
            self._require(False, f"the {how} of one run reached the next with its id: {error}")

    async def _resume_schedule(self):
        def is_paused():
            row = self.witness.store.schedules._rows["default", _ID]
            return ScheduleState.FromString(row.body).described.paused

        await self.pause(3)
        await self.client.schedule(_ID, standby, cron="0 0 1 1 *")
        pause = await self._do(
            "a pause", lambda client: client.get_schedule(_ID).pause(), is_paused
        )
        await self.client.get_schedule(_ID).resume()
        await pause.repeat(undone=True)
        self._require(not is_paused(), "a repeated pause undid the resume that followed it")

    async def _do(self, what, act, happened):
        request = self.request(what, act, happened)
        self._require(await request.send(), f"{what} was refused: {request.refusal}")
        return request

    def _require(self, holds, problem):
        self.witness.require(holds, "promise 8", problem)
