"""Two callers send a chat updates, which they stop, bound and repeat, while it continues as new."""

import asyncio
from contextlib import suppress

from pydantic import BaseModel

from retoma import (
    DeadlineExceeded,
    Retry,
    Signal,
    Update,
    UpdateFailed,
    activity,
    condition,
    continue_as_new,
    emit,
    finish_handlers,
    workflow,
)
from tests.simulation.stories.story import Story

_PER_HISTORY = 3
_PER_CALLER = 5

say = Update("say", int, int)
leave = Signal("leave")


class Said(BaseModel):
    begun: list[int] = []
    finished: list[int] = []
    has_overlapped: bool = False


@activity(retry=Retry(attempts=None, first_delay=0.2))
async def respond(number: int) -> None:
    await emit(number)
    await asyncio.sleep(number % 3 * 0.6)


@workflow(updates=[say], signals=[leave])
async def talk(busy: str, said: Said) -> Said:
    left, under_way, before = [], set(), len(said.begun)

    async def handle(number: int) -> int:
        said.begun.append(number)
        said.has_overlapped |= bool(under_way)
        under_way.add(number)
        try:
            await respond(number)
        finally:
            under_way.remove(number)
        said.finished.append(number)
        return len(said.finished)

    leave.on(left.append)
    say.on(handle, busy=busy, validate=lambda number: number % 7 != 0)
    await condition(lambda: left or len(said.begun) >= before + _PER_HISTORY)
    await finish_handlers()
    if not left:
        continue_as_new(busy, said)
    return said


class Chats(Story):
    code = (talk, respond)

    async def play(self):
        # By number: its result, or else the error that its caller got.
        self._told = {}
        self._busy = self.dice.choice(["queue", "queue", "interrupt", "refuse", "parallel"])
        await self.pause(2)
        run = await self.client.start(talk, self._busy, Said(), id="talk", update=(say, 1), key="1")
        self._followers = [asyncio.create_task(self._follow(run, 1))]
        await asyncio.gather(self._speak(100), self._speak(200))
        await self.pause(2)
        await run.signal(leave)
        self._said = await run.result()
        await asyncio.gather(*self._followers)

    def check(self):
        said = self._said
        self._require(len(said.begun) == len(set(said.begun)), f"one was handled twice: {said}")
        self._require(self._busy == "parallel" or not said.has_overlapped, "handlers overlapped")
        for caller in (1, 2):
            own = [number for number in said.begun if number // 100 == caller]
            self._require(own == sorted(own), f"they were handled in the order {own}")
        for number, told in self._told.items():
            result = said.finished.index(number) + 1 if number in said.finished else None
            has_begun = isinstance(told, int) or "was cut off" in told
            is_true = result == (told if isinstance(told, int) else None)
            is_true &= has_begun == (number in said.begun)
            self._require(is_true, f"the caller of {number} was told {told!r}, of {said}")

    async def _speak(self, first):
        run = self.cluster.connect().run("talk")
        for number in range(first, first + _PER_CALLER):
            await asyncio.sleep(self.dice.choice([0, 0, 0.5, 2]))
            deadline = self.dice.choice([None, None, None, 0.5, 2])
            await run.start_update(say, number, key=str(number), deadline=deadline)
            self._followers.append(asyncio.create_task(self._follow(run, number)))

    async def _follow(self, run, number):
        reply, shown = run.reply(str(number)), []
        if self.dice.random() < 0.25:
            await self.pause(1)
            await reply.cancel()
        with suppress(UpdateFailed, DeadlineExceeded):
            async for chunk in reply.stream():
                shown = [it for it in shown if it.source != chunk.source or not chunk.reset]
                shown += [chunk] * (not chunk.reset)
            self._require([it.value for it in shown] == [number], f"{number} showed {shown}")
        told = self._told[number] = await _ending(reply.result())
        await self.pause(3)
        again = await _ending(run.update(say, number, key=str(number)))
        self._require(again == told, f"{number} got {told!r} first, and then {again!r}")

    def _require(self, holds, problem):
        self.witness.require(holds, "promise 8", f"of the updates, {problem}")


async def _ending(result):
    try:
        return await result
    except (UpdateFailed, DeadlineExceeded) as error:
        return str(error)
