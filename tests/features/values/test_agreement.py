"""The server accepts an answer exactly if the worker can read it."""

from datetime import date
from decimal import Decimal
from typing import Annotated

import pytest
from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel
from pydantic.json_schema import SkipJsonSchema

from retoma import InvalidPayload, Signal, workflow
from tests.support.waiting import until_explained


class Camel(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel)
    is_approved: bool


class Skipping(BaseModel):
    note: str | SkipJsonSchema[None] = None


class Digest(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
    digest: Annotated[bytes, Field(max_length=32)]


class Stripped(BaseModel):
    model_config = ConfigDict(str_strip_whitespace=True)
    code: str = Field(max_length=3)


class Payout(BaseModel):
    day: date = date(2030, 1, 1)
    amount: Decimal = Field(default=Decimal(1), gt=0)
    iban: str = Field(default="ES00", pattern=r"^[A-Z]{2}\d+$")


CASES = {
    "camel": (Camel, [{}, {"isApproved": "no"}], {"isApproved": True}),
    "skipping": (Skipping, [{"note": 5}], {"note": None}),
    "digest": (Digest, [{"digest": "A" * 44}], {"digest": "A" * 43 + "="}),
    "stripped": (Stripped, [{"code": " abcd "}], {"code": " abc "}),
    "payout": (
        Payout,
        [
            *({"day": day} for day in ("31/12/2026", "2026-02-30", "")),
            *({"amount": amount} for amount in ("12,50", "€12.50", "-5", -5)),
            {"iban": "text"},
        ],
        {"day": "2026-12-31", "amount": "12.50", "iban": "ES12"},
    ),
}


@pytest.mark.parametrize("case", CASES)
async def test_with_no_worker_up_the_server_judges_as_the_worker_does(served, case):
    kind, refused, accepted = CASES[case]
    answer = Signal("answer", kind)

    @workflow(signals=[answer])
    async def flow(first: kind) -> bool:
        return first == await answer.receive() == await answer.hook("token").receive()

    client, worker = served.client, await served.worker(flow)
    run = await client.start("flow", accepted)
    await until_explained(run, "signal 'answer'")
    await served.stop(worker)
    for value in refused:
        with pytest.raises(InvalidPayload):
            await run.signal("answer", value)
        with pytest.raises(InvalidPayload):
            await client.start("flow", value)
    await run.signal("answer", accepted)

    worker = await served.worker(flow)
    await until_explained(run, "token")
    await served.stop(worker)
    for value in refused:
        with pytest.raises(InvalidPayload):
            await client.resume("token", value)
    await client.resume("token", accepted)
    await served.worker(flow)
    assert await run.result() is True
