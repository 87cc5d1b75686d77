"""An agent whose conversation changes in every way, and that checks what its activity is given."""

import asyncio
from hashlib import sha256
from random import Random

from pydantic import BaseModel

from retoma import Concurrency, Retry, activity, activity_info, continue_as_new, workflow

EDITS = (
    "grow",
    "grow",
    "grow",
    "shrink",
    "middle",
    "front",
    "replace",
    "same",
    "empty",
    "parallel",
)


class Message(BaseModel):
    text: str
    name: str | None = None


def fingerprint(system, messages):
    given = [system, *(message.model_dump_json(exclude_unset=True) for message in messages)]
    return sha256("".join(given).encode()).hexdigest()


@activity(retry=Retry(attempts=None, first_delay=0.01, backoff=1))
async def read_all(system: str, messages: list[Message], failures: int = 0) -> str:
    if activity_info().attempt <= failures:
        raise ConnectionError
    return fingerprint(system, messages)


limited = read_all.options(limits=[Concurrency("readers", 3)])


@workflow
async def converse(seed: int, turns: int, generations: int = 1) -> int:
    """Returns how many calls of its last generation got other values than they were given."""
    dice, messages, wrong = Random(seed), [], 0

    def message():
        text = "".join(dice.choices('aé🙂\n"', k=dice.choice([5, 900, 2500])))
        return Message(text=text, **dice.choice([{}, {"name": None}]))

    async def ask(system, given):
        read = dice.choice([read_all, read_all, limited])
        return await read(system, given, dice.choice([0, 0, 1])) != fingerprint(system, given)

    for _ in range(turns):
        edit, place = dice.choice(EDITS), dice.randrange(len(messages) + 1)
        messages = {
            "shrink": messages[:place],
            "middle": [*messages[:place], message(), *messages[place + 1 :]],
            "front": [*messages[1:], message()],
            "replace": [message(), message()],
            "same": messages,
            "empty": [],
        }.get(edit, [*messages, message()])
        systems = "abc" if edit == "parallel" else "a"
        wrong += sum(await asyncio.gather(*(ask(each * 3000, messages) for each in systems)))
    if generations > 1 and not wrong:
        continue_as_new(seed + 1, turns, generations - 1)
    return wrong
