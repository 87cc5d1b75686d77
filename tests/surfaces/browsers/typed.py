"""Workflows whose types are hard to put into one document."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field, create_model
from pydantic.json_schema import SkipJsonSchema
from typing_extensions import TypeAliasType

from retoma import Signal, Update, condition, workflow


class Order(BaseModel):
    """What was bought. */ ends a comment in TypeScript."""

    sku: Annotated[str, Field(pattern="^[A-Z]")]
    count: int = 1
    gift_note: str = Field(alias="giftNote")
    kind: Literal["new", "used"] = "new"
    # Fields that are named like keywords.
    default: bool = False
    ref: int = Field(0, alias="x-ref")
    internal_flag: SkipJsonSchema[bool] = False


class Tree(BaseModel):
    label: str
    children: list["Tree"] = []


OtherOrder = create_model("Order", cents=int)
Nested = TypeAliasType("Nested", "int | list[Nested]")

shipped = Signal("shipped", str)
note, other_note = Signal("note", str), Signal("note", int)
close = Signal("close")
grow = Update("grow", Tree, int)
rename = Update("re/name {é}", str, Tree)


@workflow(signals=[note, close], updates=[grow, rename])
async def buy(order: Order, rush: bool = False) -> Tree:
    tree = Tree(label=order.sku)

    def add(child: Tree) -> int:
        tree.children.append(child)
        return len(tree.children)

    grow.on(add)
    rename.on(lambda label: tree.model_copy(update={"label": label}))
    await close.receive()
    return tree


@workflow(name="pay/{out} ~1", signals=[other_note])
async def pay(order: OtherOrder, original: Order | None = None) -> int:
    return order.cents


@workflow(name="pay_{out}_~1")
async def total(first: Nested, *rest: OtherOrder) -> dict[str, int]:
    return {"cents": sum(order.cents for order in rest)}


class Charge(BaseModel):
    """Is read under one name, and written under another."""

    amount_cents: int = Field(validation_alias="amountCents")
    card_id: str = Field(alias="cardId")


class Fee(BaseModel):
    """Cannot be read under its alias, so all that holds one is written without aliases."""

    fee_cents: int = Field(serialization_alias="feeCents")


class Receipt(BaseModel):
    card_id: str = Field(alias="cardId")
    fee: Fee | None = None


echo = Update("echo", Charge, Charge)


@workflow(updates=[echo])
async def charge(charged: Charge) -> Charge:
    return charged


@workflow
async def receipt(given: Receipt) -> Receipt:
    return given


@workflow(name="100%")
async def untyped() -> None:
    """Gets no paths, and must not spoil those of the others."""


@workflow
async def idle() -> None:
    await condition(lambda: False)
