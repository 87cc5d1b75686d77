"""Code that would make another value of what a run was given blocks the run."""

from datetime import datetime
from typing import Annotated

import pytest
from pydantic import AfterValidator, AliasChoices, BaseModel, Field, field_validator

from retoma import Retry, Signal, activity, workflow
from tests.features.deploys.deploying import Fleet, until_retrying, why_blocked
from tests.support.waiting import until_explained

go = Signal("go", int)


class Order(BaseModel):
    cents: int
    dry_run: bool = False


class Renamed(BaseModel):
    cents: int
    simulate: bool = False


class Capped(Order):
    @field_validator("cents")
    @classmethod
    def cap(cls, cents):
        return min(cents, 100)


@pytest.mark.parametrize("via", ["input", "signal", "result"])
@pytest.mark.parametrize("new", [Renamed, Capped])
async def test_a_deploy_does_not_change_a_value_that_was_read(served, new, via):
    sent = Order(cents=500, dry_run=True)

    def code(kind):
        @activity
        async def fetch() -> kind:
            return sent

        @workflow
        async def pay(order: kind) -> list:
            if via != "input":
                order = await (fetch() if via == "result" else Signal("order", kind).receive())
            await go.receive()
            return list(order.model_dump().values())

        return pay, fetch

    fleet = Fleet(served)
    await fleet.deploy(*code(Order))
    run = await served.client.start("pay", sent)
    await run.signal("order", sent)
    await until_explained(run, "signal 'go'")
    await fleet.deploy(*code(new))
    await run.signal(go, 1)
    assert ("dry_run" if new is Renamed else "cents") in await why_blocked(run)
    await fleet.deploy(*code(Order))
    assert await run.result() == [500, True]


class Aliased(BaseModel):
    cents: int
    simulate: bool = Field(False, validation_alias=AliasChoices("simulate", "dry_run"))


class Shorter(BaseModel):
    cents: int = 0


class Longer(Order):
    urgent: bool = False


@pytest.mark.parametrize(
    ("new", "seen"), [(Aliased, [500, True]), (Shorter, [500]), (Longer, [500, True, False])]
)
async def test_a_field_may_be_added_removed_or_renamed_with_an_alias(fleet, new, seen):
    def code(kind):
        @workflow
        async def pay(order: kind) -> list:
            await go.receive()
            return list(order.model_dump().values())

        return pay

    await fleet.deploy(code(Order))
    run = await fleet.waiting("pay", {"cents": 500.0, "dry_run": True, "never_read": True})
    await fleet.deploy(code(new))
    await run.signal(go, 1)
    assert await run.result() == seen


class Untidy(BaseModel):
    at: datetime
    tags: set[str]
    note: Annotated[str, AfterValidator(str.strip)]
    urgent: bool = False


async def test_a_value_that_its_type_respells_replays(app):
    @workflow
    async def tidy(given: Untidy) -> str:
        await go.receive()
        return given.note

    await app.worker(tidy)
    sent = {"at": "2026-01-01T00:00:00+00:00", "tags": [*"cabbage"], "note": " a ", "extra": True}
    run = await app.client.start("tidy", sent)
    await until_explained(run, "signal 'go'")
    await run.signal(go, 1)
    assert await run.result() == "a"


async def test_a_renamed_field_does_not_reach_a_retrying_activity(fleet):
    def code(kind, is_up):
        @activity(retry=Retry(attempts=None, first_delay=0.05, backoff=1))
        async def charge(order: kind) -> list:
            assert is_up
            return list(order.model_dump().values())

        @workflow
        async def buy() -> list:
            return await charge(kind(cents=500, dry_run=True))

        return charge, buy

    await fleet.deploy(*code(Order, False))
    await until_retrying(run := await fleet.client.start("buy"))
    await fleet.deploy(*code(Renamed, True))
    assert "dry_run" in await why_blocked(run)
    await fleet.deploy(*code(Order, True))
    assert await run.result() == [500, True]
