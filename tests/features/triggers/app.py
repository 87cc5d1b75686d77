"""Workflows that events start and cancel, and a way to read what an event has done."""

from typing import Any

from pydantic import BaseModel

from retoma import Signal, Trigger, wait_for_event, workflow
from retoma.v1.triggers_pb2 import ListEventsRequest, ReactionState
from tests.support.waiting import until


class Order(BaseModel):
    order_id: str
    cents: int = 0


class Edit(BaseModel):
    doc: str
    text: str = ""


placed = Signal("placed", dict[str, Any])
withdrawn = Signal("withdrawn", dict[str, Any])
paid = Signal("paid", Order)
edited = Signal("edited", Edit)
deleted = Signal("deleted", Edit)
go = Signal("go")


@workflow(
    start_on=[Trigger(placed, match={"shop.open": True}, id="order-{order_id}")],
    cancel_on=[Trigger(withdrawn, id="order-{order_id}")],
)
async def fulfil(order: Order) -> int:
    await wait_for_event(paid, match={"order_id": order.order_id})
    return order.cents


@workflow(start_on=[Trigger(placed, match={"audit": 1})])
async def audit(event: dict[str, Any]) -> list[str]:
    return sorted(event)


@workflow(
    start_on=[Trigger(edited, id="index-{doc}", debounce="10m")],
    cancel_on=[Trigger(deleted, id="index-{doc}")],
)
async def reindex(edit: Edit) -> str:
    if edit.text == "slow":
        await go.receive()
    return edit.text


def order(order_id, **fields):
    return {"order_id": order_id, "shop": {"open": True}, **fields}


async def listed(client, name):
    """The events of that name, oldest first."""
    page = await client._connection.call("ListEvents", ListEventsRequest(name=name, page_size=200))
    return page.events[::-1]


async def reactions(client, name):
    """The (state, run id, reason) of each reaction to those events, oldest first."""
    return [
        (ReactionState.Name(it.state).removeprefix("REACTION_STATE_").lower(), it.run_id, it.reason)
        for event in await listed(client, name)
        for it in event.reactions
    ]


async def settled(client, name):
    """The same, once none is pending."""

    async def found():
        all_of_them = await reactions(client, name)
        return all(state != "pending" for state, *_ in all_of_them) and all_of_them

    return await until(found, pause=0.03)


def states(found):
    return [state for state, *_ in found]
