"""Chats that take updates through all the faults, and continue as new on the way."""

import asyncio

from retoma import (
    RetomaError,
    Retry,
    Signal,
    Update,
    activity,
    condition,
    continue_as_new,
    emit,
    finish_handlers,
    workflow,
)
from tests.faults.chaos.audit import UPDATES

_CHATS = 4
_AT_ONCE = 3
_PER_HISTORY = 5

ask = Update("ask", int, list[int])
leave = Signal("leave")


@activity(retry=Retry(attempts=None))
async def speak(number: int) -> None:
    await emit(number)
    await asyncio.sleep(0.2)


@workflow(updates=[ask], signals=[leave])
async def chat(heard: list[int]) -> list[int]:
    left, before = [], len(heard)

    async def answer(number: int) -> list[int]:
        heard.append(number)
        await speak(number)
        return [number, len(heard)]

    leave.on(left.append)
    ask.on(answer)
    await condition(lambda: left or len(heard) >= before + _PER_HISTORY)
    await finish_handlers()
    if not left:
        continue_as_new(heard)
    return heard


class Chats:
    """Keeps some chats busy, from both clients in turn, until `finish` is called."""

    def __init__(self, clients):
        self._clients = clients
        self._is_over = False
        self._tasks = [asyncio.create_task(self._talk(f"chat-{n}")) for n in range(_CHATS)]

    def cancel(self):
        for task in self._tasks:
            task.cancel()

    async def finish(self, patience):
        """Return how many replies came, and the broken promises with their evidence."""
        self._is_over = True
        done, stuck = await asyncio.wait(self._tasks, timeout=patience)
        count, broken = 0, [(UPDATES, "a chat is stuck")] * len(stuck)
        for task in done:
            try:
                heard, replies = task.result()
            except RetomaError as error:
                broken.append((UPDATES, f"a chat's caller got {error!r}"))
            else:
                count, broken = count + len(replies), broken + audit(heard, replies)
        return count, broken

    async def _talk(self, id):
        run, replies = await self._clients[0].start(chat, [], id=id), []
        while not self._is_over:
            numbers = range(len(replies), len(replies) + _AT_ONCE)
            sent = [await self._clients[n % 2].run(id).start_update(ask, n) for n in numbers]
            replies += [(await _shown(reply), await reply.result()) for reply in sent]
        await run.signal(leave)
        return await run.result(), replies


async def _shown(reply):
    shown = {}
    async for chunk in reply.stream():
        shown[chunk.source] = [] if chunk.reset else [*shown.get(chunk.source, ()), chunk.value]
    return [value for values in shown.values() for value in values]


def audit(heard, replies):
    """Message n is handled once, as the nth, and its reply shows and returns only its own."""
    broken = [] if heard == list(range(len(replies))) else [f"a chat heard {heard}"]
    broken += [f"{n} got {it}" for n, it in enumerate(replies) if it != ([n], [n, n + 1])]
    return [(UPDATES, why) for why in broken]
