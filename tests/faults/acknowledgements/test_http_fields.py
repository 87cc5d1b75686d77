"""The HTTP API shows what a caller can use, and nothing that is the protocol's own."""

import json
import re
from pathlib import Path

from pydantic import BaseModel, Field

from retoma import activity, random, workflow
from retoma_server.web.rest import openapi

# Each schema's properties, and each operation's parameters and body fields.
PUBLIC = json.loads(Path(__file__).with_name("http_fields.json").read_text())


def names_in(document):
    names = {name: list(it["properties"]) for name, it in document["components"]["schemas"].items()}
    for operation in (it for path in document["paths"].values() for it in path.values()):
        body = operation.get("requestBody", {}).get("content", {}).get("application/json", {})
        given = [it["name"] for it in operation["parameters"] if it["in"] != "header"]
        names[operation["operationId"]] = [*given, *body.get("schema", {}).get("properties", ())]
    return {name: " ".join(sorted(fields)) for name, fields in names.items()}


def test_a_new_protobuf_field_is_public_only_on_purpose():
    """Hide a new field in `web/rest/fields.py` or `routes.py`, or add it to `http_fields.json`."""
    assert names_in(openapi.document()) == PUBLIC


class Order(BaseModel):
    cents: int = Field(gt=0)
    lines: list[int]
    note: str = "none"


@activity
async def book(*, order: Order, draw: float, currency: str = "EUR") -> Order:
    return order


@workflow
async def places(order: Order) -> Order:
    return await book(order=order, draw=random().random())


async def test_a_history_has_only_the_documented_fields(served, http):
    await served.worker(places, book)
    start = {"workflow": "places", "args": [{"cents": 1, "lines": []}], "id": "r"}
    done = await http.post("/api/v1/execute", json=start, headers={"Idempotency-Key": "k"})
    assert done.json()["status"] == "completed"
    await (await served.client.run("r").fork(id="copy")).result()
    known = {*" ".join(PUBLIC.values()).split(), *Order.model_fields}
    for path in ("runs/r", "runs/r/history", "runs/copy/history", "queues"):
        text = (await http.get(f"/api/v1/{path}")).raise_for_status().text
        assert set(re.findall(r'"(\w+)":', text)) <= known


async def test_a_422_lists_every_field_that_does_not_fit(served, http):
    await served.worker(places, book)
    order = {"cents": -5, "lines": [1, "two"]}
    refused = await http.post("/api/v1/runs", json={"workflow": "places", "args": [order]})
    assert refused.status_code == 422
    problems = refused.json()["error"]["problems"]
    assert [it["path"] for it in problems] == [["cents"], ["lines", "1"]]
    assert "greater than 0" in problems[0]["reason"]
