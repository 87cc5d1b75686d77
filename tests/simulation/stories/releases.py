"""An app that moves money, and the changes that a deploy may make to it."""

import itertools
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cache
from types import SimpleNamespace
from typing import Any

from pydantic import BaseModel, Field

from retoma import (
    FatalError,
    Retry,
    Signal,
    activity,
    activity_info,
    random,
    run_info,
    uuid4,
    workflow,
)
from retoma._replay.context import running_instance

CHANGES = (
    "reordered parameters",
    "renamed parameters",
    "required field in the input",
    "required field in a signal",
    "required field in an argument",
    "extra random draw",
)
AMOUNT = Decimal("12.50")

_RETRY = Retry(attempts=None, first_delay=1, max_delay=1)


@dataclass
class Books:
    """What the app's code has done in one seed. Workflow code cannot see a context variable."""

    # (run id, activity, idempotency key, what it was given), for each execution.
    calls: list = field(default_factory=list)
    # The runs in which changed code has done more than replay.
    advanced: set = field(default_factory=set)
    references: Any = field(default_factory=itertools.count)


current = SimpleNamespace(books=Books())
finish = Signal("finish")


def _reference():
    return f"reference-{next(current.books.references)}"


def _book(given):
    info = activity_info()
    current.books.calls.append((info.run_id, info.name, info.idempotency_key, given))


class Order(BaseModel):
    name: str
    # How many attempts at the payment fail, and whether the last step does.
    failures: int
    doomed: bool
    reference: str = Field(default_factory=_reference)


class Refund(BaseModel):
    name: str
    reference: str = Field(default_factory=_reference)


class Money(BaseModel):
    amount: Decimal
    failures: int
    memo: str | None = None


def _with_currency(model):
    fields = {"__annotations__": {"currency": str}, "__module__": __name__}
    return type(model.__name__, (model,), fields)


@activity(retry=_RETRY)
async def note(seen: list[str], doomed: bool) -> None:
    _book(seen)
    if doomed and not activity_info().run_id.startswith("fork"):
        raise FatalError("doomed")


def _pay(source, target, money):
    _book((source, target, str(money.amount), "memo" in money.model_fields_set))
    if activity_info().attempt <= money.failures:
        raise ConnectionError


@cache
def release(change=None):
    """The app as it was first deployed, or with one of `CHANGES`."""
    order_type = _with_currency(Order) if change == "required field in the input" else Order
    refund_type = _with_currency(Refund) if change == "required field in a signal" else Refund
    money_type = _with_currency(Money) if change == "required field in an argument" else Money
    refund = Signal("refund", refund_type)
    parties = {"source": "buyer", "target": "seller"}

    if change == "reordered parameters":

        async def pay(*, target: str, source: str, money: Money) -> None:
            _pay(source, target, money)

    elif change == "renamed parameters":
        parties = {"payer": "buyer", "payee": "seller"}

        async def pay(*, payee: str = "nobody", payer: str = "nobody", money: Money) -> None:
            _pay(payer, payee, money)

    else:

        async def pay(*, source: str, target: str, money: money_type) -> None:
            _pay(source, target, money)

    pay = activity(retry=_RETRY)(pay)

    def advance():
        if change and not running_instance().replaying:
            current.books.advanced.add(run_info().id)

    @workflow(signals=[refund, finish])
    async def transfer(order: order_type) -> list[str]:
        """Show each `note` all that the run has seen so far."""
        advance()
        seen = [order.reference]
        refund.on(lambda it: seen.extend([it.name, it.reference]))
        if change == "extra random draw":
            random().random()
        seen.append(str(uuid4()))
        await note(seen, False)
        advance()
        currency = {} if money_type is Money else {"currency": "EUR"}
        await pay(**parties, money=money_type(amount=AMOUNT, failures=order.failures, **currency))
        await note(seen, False)
        await finish.receive()
        await note(seen, order.doomed)
        return seen

    return SimpleNamespace(transfer=transfer, refund=refund, code=(transfer, pay, note))
