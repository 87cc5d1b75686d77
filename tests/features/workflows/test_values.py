"""Values on their whole way: through a start, an activity, a signal, Postgres and a result."""

import enum
import math
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from decimal import Decimal

import pytest
from pydantic import BaseModel

import retoma
from retoma import Signal, activity, workflow
from tests.features.workflows.histories import events


class Colour(enum.Enum):
    RED = "red"


class Line(BaseModel):
    price: Decimal


@dataclass
class Awkward:
    text: str
    large: int
    line: Line
    moment: datetime
    data: bytes
    colour: Colour
    by_number: dict[int, tuple[float, ...]]


VALUE = Awkward(
    text="nul \0, quote ', emoji \U0001f9fe",
    large=2**63 + 1,
    line=Line(price=Decimal("0.10")),
    moment=datetime(2031, 3, 30, 2, 30, 0, 1, timezone(timedelta(hours=5, minutes=45))),
    data=bytes(range(256)),
    colour=Colour.RED,
    by_number={2: (0.1, -0.0), 1: ()},
)
sent = Signal("sent", Awkward)


@activity
async def echo(value: Awkward) -> Awkward:
    return value


@activity
async def plain(text: str, number: float, anything=None) -> str:
    return text


async def test_values_come_back_equal_in_value_and_type(app):
    @workflow(signals=[sent])
    async def carries(value: Awkward) -> list[Awkward]:
        inline = await retoma.step("inline", lambda: value, result=Awkward)
        return [value, await echo(value), await sent.receive(), inline]

    await app.worker(carries, echo)
    run = await app.client.start(carries, VALUE, signal=(sent, VALUE))
    results = await run.result()
    assert results == [VALUE] * 4
    assert {repr(each.by_number) + repr(each.line) for each in results} == {
        "{2: (0.1, -0.0), 1: ()}Line(price=Decimal('0.10'))"
    }
    assert {each.moment.utcoffset() for each in results} == {VALUE.moment.utcoffset()}


async def test_an_argument_that_is_refused_leaves_no_half_made_command(app):
    @workflow
    async def tries() -> str:
        for args in [("\ud800", 1), ("", math.nan), ("", 1, object()), ("", 1, {1: 2}), (1, 1)]:
            with pytest.raises(retoma.InvalidPayload, match="plain"):
                await plain(*args)
        return await plain("fine", 1)

    await app.worker(tries, plain)
    run = await app.client.start(tries)
    assert await run.result() == "fine"
    assert [event.step for event in await events(run, "activity")] == [1]


async def test_a_run_fails_by_name_if_its_input_or_result_misfits(app):
    @workflow
    async def counts(number: int) -> int:
        return "many"

    unchecked = await app.client.start("counts", "three")  # no worker has told its types yet
    await app.worker(counts)
    with pytest.raises(retoma.RunFailed, match=r"InvalidPayload.*number"):
        await unchecked.result()
    with pytest.raises(retoma.RunFailed, match=r"InvalidPayload.*the result of counts"):
        await app.client.execute(counts, 3)
