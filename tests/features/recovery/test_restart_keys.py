"""A restart that has no message is repeated under a key of its own."""

from functools import partial

import httpx
import pytest

from retoma import (
    AlreadySent,
    RunExists,
)
from retoma.v1.run_service_pb2 import (
    IF_ENDED_RESTART,
    StartRequest,
)
from tests.features.recovery.app import chain, do, waiter, world
from tests.features.recovery.test_repeats import (
    YES,
    was_left_alone,
)


async def test_a_restart_that_is_repeated_under_its_key_pays_once(client):
    restarting = {"id": "w", "if_ended": "restart"}
    first = await client.start(chain, ["pay"], key="may", **restarting)
    await first.result()

    again = await client.start(chain, ["pay"], key="may", **restarting)
    await client.execute(chain, ["pay"], key="may", **restarting)
    assert (first.created, again.created, len(world.keys_of("pay"))) == (True, False, 1)

    for key in ("june", "june", "may"):
        await client.execute(chain, ["pay"], key=key, **restarting)
    assert len(world.keys_of("pay")) == 2
    with pytest.raises(AlreadySent):
        await client.execute(chain, ["refund"], key="june", **restarting)


async def test_a_new_key_is_refused_while_another_calls_run_is_open(client):
    start = partial(client.start, waiter, id="w", if_ended="restart")
    may = await start(key="may")
    with pytest.raises(RunExists, match="still open"):
        await start(key="june")
    assert not (await start(key="may")).created
    assert await was_left_alone(may)

    assert (await start(key="june")).created


@pytest.mark.parametrize("more", [{"signal": "approve", "signal_payload": YES}, {}])
async def test_only_one_call_under_a_key_is_told_that_it_made_the_run(client, more):
    call = client._connection.call
    request = partial(
        StartRequest, workflow="waiter", id="w", if_ended=IF_ENDED_RESTART, key="may", **more
    )
    first = await call("Start", request(request_id="one"))
    # The first try of another caller has never arrived.
    other = await call("Start", request(request_id="other", retries=1))

    assert (first.created, other.created) == (True, False)


@pytest.mark.parametrize("more", [{"signal": "approve", "signal_payload": "yes"}, {}])
async def test_an_idempotency_key_with_another_restart_key_is_refused(served, more):
    await served.worker(chain, do)
    url = f"{served.main.http_url}/api/v1/runs"
    body = {"workflow": "chain", "args": [["pay"]], "id": "w", "if_ended": "restart", **more}
    async with httpx.AsyncClient(trust_env=False, headers={"Idempotency-Key": "k"}) as http:
        (await http.post(url, json=body | {"key": "a"})).raise_for_status()
        await served.client.run("w").result()
        again = await http.post(url, json=body | {"key": "b"})
    await served.client.run("w").result()

    assert (again.status_code, len(world.keys_of("pay"))) == (409, 1)
