"""A scene in which signed deliveries arrive, twice each, while a server and Postgres are killed."""

import asyncio
import json
from contextlib import suppress
from itertools import cycle

import httpx

from retoma import RetomaError
from retoma.v1.triggers_pb2 import REACTION_STATE_PENDING, ListEventsRequest
from tests.faults.chaos.audit import TRIGGER
from tests.features.triggers import senders
from tests.support.waiting import until

_KINDS = ("changed", "paid", "opened", "changed", "closed", "changed")
_PATIENCE = 90


async def scene(fleet, numbers):
    client, servers = fleet.clients[0], cycle(fleet.servers)
    labels = {"bank": str(numbers[0])}
    await senders.create(client, "bank", "stripe", labels={"bank": "{scene}"})

    async def deliver(number):
        for place, kind in enumerate(_KINDS):
            event = {"id": f"{number}:{place}", "type": kind, "case": number, "scene": numbers[0]}
            for _ in range(2):
                await until(lambda it=event: post(json.dumps(it)), timeout=_PATIENCE, pause=0.1)
            await asyncio.sleep(fleet.lease / len(_KINDS))  # so that the faults fall among them

    async def post(body):
        with suppress(httpx.TransportError):
            url = f"{next(servers).http_url}/webhooks/bank"
            return (await http.post(url, content=body, headers=senders.stripe(body))).is_success

    async def strike():
        await fleet.kill_server()
        await fleet.crash_postgres()

    async def is_settled():
        request = ListEventsRequest(name="bank", page_size=len(numbers) * len(_KINDS))
        events = (await client._connection.call("ListEvents", request)).events
        return all(it.state != REACTION_STATE_PENDING for each in events for it in each.reactions)

    async def outcome(run_id):
        try:
            return await asyncio.wait_for(client.run(run_id).result(), _PATIENCE)
        except (RetomaError, TimeoutError) as error:
            return type(error).__name__

    async with httpx.AsyncClient(trust_env=False, timeout=30) as http:
        await asyncio.gather(strike(), *map(deliver, numbers))
    await until(is_settled, timeout=_PATIENCE, pause=0.1)
    runs = [run async for run in client.runs(labels=labels)]
    outcomes = await asyncio.gather(*(outcome(run.id) for run in runs))
    return audit(numbers, [(run.workflow, it) for run, it in zip(runs, outcomes, strict=True)])


def audit(numbers, outcomes):
    """Compare each run's workflow and outcome with what the deliveries should have led to."""
    expected = [
        it
        for number in numbers
        for it in (
            ("receipt", f"{number}:1"),
            ("case", "RunCancelled"),
            ("statement", f"{number}:5"),
        )
    ]
    return [
        (TRIGGER, f"{outcomes.count(it)} runs ended as {it}, and {expected.count(it)} should have")
        for it in sorted({*expected, *outcomes})
        if outcomes.count(it) != expected.count(it)
    ]
