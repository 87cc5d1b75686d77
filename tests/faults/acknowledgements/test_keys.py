"""One key stands for one call: a repeat is known, and another call under it is refused."""

from decimal import Decimal

from retoma import Signal, workflow
from retoma_server.web.rest.routes import PREFIX as API
from tests.features.deploys.deploying import Fleet
from tests.support.waiting import until_explained

KEY = {"Idempotency-Key": "k"}


async def test_a_repeated_start_is_not_refused_after_parameters_are_reordered(served, http):
    @workflow(name="transfer")
    async def old(source: str, target: str) -> str:
        return f"{source} pays {target}"

    @workflow(name="transfer")
    async def new(target: str, source: str) -> str:
        return f"{source} pays {target}"

    fleet = Fleet(served)
    await fleet.deploy(old)
    post = {"json": {"workflow": "transfer", "args": ["buyer", "seller"]}, "headers": KEY}
    assert (await http.post(f"{API}/execute", **post)).status_code == 200
    await fleet.deploy(new)
    again = await http.post(f"{API}/execute", **post)
    assert again.status_code == 200, again.text


async def test_another_signal_under_a_used_key_is_not_acknowledged(served, http):
    await served.client.start("unserved", id="r")
    url = f"{API}/runs/r/signals/approve"
    assert (await http.post(url, json=True, headers=KEY)).is_success
    assert (await http.post(url, json=True, headers=KEY)).is_success
    assert (await http.post(url, json=False, headers=KEY)).status_code == 409
    assert (await http.post(f"{API}/runs/r/signals/other", json=True, headers=KEY)).is_error
    # `key` names the message, whose redelivery may differ, so that is dropped as ever.
    assert (await http.post(f"{url}?key=k", json=False)).is_success
    codes = [
        (await http.post(f"{API}/events/e", json=n, headers=KEY)).status_code for n in (1, 1, 2)
    ]
    assert codes == [200, 200, 409]


go = Signal("go", int)


async def test_a_repeated_answer_with_key_in_the_query(served, http):
    @workflow
    async def asks() -> int:
        return await go.hook("t").receive()

    await served.worker(asks)
    replies = []
    for id in "ab":
        await until_explained(await served.client.start(asks, id=id), "hook")
        replies.append(await http.post(f"{API}/hooks/t?key=k", json=1))
    assert replies[0].json() == replies[1].json() == {"run_id": "a"}


async def test_a_json_number_for_a_decimal_is_not_rounded(served, http):
    @workflow
    async def transfer(amount: Decimal) -> str:
        return str(amount)

    await served.worker(transfer)
    outcomes = []
    for amount in ("1.123456789012345678", '"1.123456789012345678"', "12.5"):
        body = f'{{"workflow": "transfer", "args": [{amount}]}}'
        outcomes.append((await http.post(f"{API}/execute", content=body)).json())
    assert "in quotes" in outcomes[0]["failure"]["message"]
    assert [it["result"] for it in outcomes[1:]] == ["1.123456789012345678", "12.5"]


async def test_a_start_with_another_signal_under_a_used_key_is_refused(served, http):
    body = {"workflow": "chat", "id": "a", "signal": "go", "signal_payload": 1}
    sent = (body, body, body | {"signal_payload": 2})
    replies = [await http.post(f"{API}/runs", json=each, headers=KEY) for each in sent]
    assert [reply.status_code for reply in replies] == [201, 200, 409]
