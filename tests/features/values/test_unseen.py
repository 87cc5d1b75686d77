"""What `==` does not compare arrives too, or is refused."""

from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel, ConfigDict

from retoma import InvalidPayload, Signal, activity, continue_as_new, run_info, step, workflow
from retoma._payloads.codec import codec_for

MADRID = ZoneInfo("Europe/Madrid")


class Change(BaseModel):
    name: str | None = None
    email: str | None = None


class Changes(BaseModel):
    by_user: dict[str, list[Change]]


def given(change):
    return change.model_dump(exclude_unset=True)


changed = Signal("changed", Change)


async def test_unset_fields_stay_unset_on_every_way(app):
    @activity
    async def update(change: Change) -> dict:
        return given(change)

    @activity
    async def propose() -> Change:
        return Change(name="result")

    @workflow
    async def child(change: Change) -> Change:
        return change

    @workflow(signals=[changed])
    async def flow(change: Change) -> list[dict]:
        if not run_info().generation:
            continue_as_new(change)
        return [
            await update(change),
            await update(Change(email=None)),
            given(await propose()),
            given(await child(Change(name="child"))),
            given(await step("step", lambda: Change(name="step"), result=Change)),
            given(await changed.receive()),
        ]

    await app.worker(flow, child, update, propose)
    for called in (flow, "flow"):
        run = await app.client.start(called, Change(name="New"), signal=(changed, Change(name="s")))
        names = [{"name": name} for name in ("New", "result", "child", "step", "s")]
        assert await run.result() == [names[0], {"email": None}, *names[1:]]
    assert given(await app.client.execute(child, Change(name="back"))) == {"name": "back"}
    assert await (await run.fork(step=5)).result() == await run.result()


def through(annotation, value):
    codec = codec_for(annotation)
    return codec.decode(codec.encode(value, "it"), "it")


@pytest.mark.parametrize(
    ("annotation", "value", "seen"),
    [
        (Changes, Changes(by_user={"a": [Change(name="x")]}), given),
        (deque[int], deque([1, 2], maxlen=2), lambda it: it.maxlen),
        (defaultdict[str, list[int]], defaultdict(list, a=[1]), lambda it: it.default_factory),
        (defaultdict[str, int], defaultdict(None, a=1), lambda it: it.default_factory),
        (OrderedDict[str, int], OrderedDict(b=1, a=2), repr),
        (Counter[str], Counter("abb"), repr),
        (Decimal, Decimal("1.50"), str),
        (float, -0.0, repr),
        (datetime, datetime(2026, 3, 28, 9, tzinfo=MADRID), lambda it: str(it + timedelta(1))),
        (datetime, datetime(2026, 10, 25, 2, 30, fold=1), lambda it: it.fold),
        (list[datetime], [datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=MADRID)], repr),
    ],
)
def test_it_is_kept(annotation, value, seen):
    assert seen(through(annotation, value)) == seen(value)


@dataclass
class Line:
    cents: int


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")


def with_note(value):
    value.note = "added later"
    return value


@pytest.mark.parametrize(
    ("annotation", "value", "said"),
    [
        (Line, with_note(Line(1)), "note"),
        (defaultdict[str, int], defaultdict(lambda: 7), "default_factory"),
        (Open, Open(when=datetime(2026, 1, 1)), "when"),
        (list[int], deque([1]), "deque"),
        (dict[str, int], OrderedDict(a=1), "OrderedDict"),
        (Any, Counter("a"), "Counter"),
    ],
)
def test_it_is_refused(annotation, value, said):
    with pytest.raises(InvalidPayload, match=said):
        codec_for(annotation).encode(value, "it")
