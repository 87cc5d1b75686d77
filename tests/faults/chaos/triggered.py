"""Workflows that the deliveries of one webhook start and cancel."""

from typing import Any

from retoma import Signal, Trigger, sleep, workflow

bank = Signal("bank", dict[str, Any])


def on(kind, **options):
    return [Trigger(bank, match={"type": kind}, **options)]


@workflow(start_on=on("paid"))
async def receipt(event: dict[str, Any]) -> str:
    return event["id"]


@workflow(start_on=on("opened", id="case{case}"), cancel_on=on("closed", id="case{case}"))
async def case(event: dict[str, Any]) -> None:
    await sleep("1d")


@workflow(start_on=on("changed", id="statement{case}", debounce=1))
async def statement(event: dict[str, Any]) -> str:
    return event["id"]
