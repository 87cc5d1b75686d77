"""Workflows that ask for an answer with formats, bounds and validators."""

from datetime import date
from decimal import Decimal

from pydantic import BaseModel, Field, field_validator, model_validator

from retoma import Signal, condition, continue_as_new, workflow
from tests.surfaces.web.shop import Decision, approve


class Payout(BaseModel):
    approved: bool
    pay_on: date
    amount: Decimal = Field(gt=0)
    reference: str = Field(pattern=r"^[A-Z]{2}-\d{4}$")
    instalments: int = Field(1, ge=1, le=12)
    comment: str | None = None

    @field_validator("pay_on")
    @classmethod
    def is_a_working_day(cls, day):
        if day.weekday() >= 5:
            raise ValueError("banks are closed on <that> day")
        return day

    @model_validator(mode="after")
    def explains_a_rejection(self):
        if not self.approved and not self.comment:
            raise ValueError("a rejection needs a comment")
        return self


payout = Signal("payout", Payout)


@workflow(signals=[payout])
async def pay(name: str, by_hook: bool) -> str:
    prompt = f"Pay {name}?"
    if by_hook:
        answer = await payout.hook(f"pay:{name}", prompt=prompt).receive()
    else:
        answer = await payout.receive(prompt=prompt)
    return f"{answer.approved} {answer.amount} {answer.pay_on}"


@workflow(signals=[approve])
async def asks(times: int, by_hook: bool, so_far: list[bool]) -> list[bool]:
    """Asks the very same question several times, and continues as new before the last."""
    for left in range(times, 0, -1):
        if left == 1 and times > 1:
            continue_as_new(1, by_hook, so_far)
        if by_hook:
            answer = await approve.hook("same", prompt="Pay?").receive()
        else:
            answer = await approve.receive(prompt="Pay?")
        so_far.append(answer.approved)
    return so_far


@workflow(signals=[approve])
async def collects(votes: int) -> list[bool]:
    seen: list[Decision] = []
    approve.on(seen.append)
    await condition(lambda: len(seen) >= votes)
    return [it.approved for it in seen]
