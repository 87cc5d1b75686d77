"""A `match` that names no field of its signal would wait for ever, so it is refused."""

from typing import Any

import pytest
from pydantic import BaseModel, ConfigDict, Field

from retoma import RunFailed, Signal, wait_for_event, workflow
from retoma._payloads.codec import codec_for


class Order(BaseModel):
    order_id: str = Field(alias="orderId")
    notes: dict[str, str]
    replaces: "Order | None" = None


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")
    id: str


@pytest.mark.parametrize(
    ("annotation", "path", "lacking"),
    [
        (Order, "orderId", False),
        (Order, "order_id", False),
        (Order, "notes.anything", False),
        (Order, "replaces.replaces.orderId", False),
        (Order, "ordr", True),
        (Order, "replaces.ordr", True),
        (Order | Open, "ordr", False),
        (Open, "anything", False),
        (dict[str, Any], "any.thing", False),
        (Any, "anything", False),
    ],
)
def test_only_a_field_that_cannot_be_there_is_lacking(annotation, path, lacking):
    assert codec_for(annotation).lacks(path) == lacking


@pytest.mark.parametrize("wait", [wait_for_event, Signal.receive])
async def test_a_misspelt_path_fails_the_run_by_name(served, wait):
    @workflow
    async def waits() -> None:
        await wait(Signal("placed", Order), match={"ordr": "A-1"})

    await served.worker(waits)
    with pytest.raises(RunFailed, match="the field 'ordr'"):
        await served.client.execute(waits)
