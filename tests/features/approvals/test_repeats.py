"""A repeated answer has one effect, and gets its first reply again."""

import asyncio

import httpx
import pytest

from retoma import HookClosed, workflow
from tests.features.approvals.app import NO, YES, approve, questions, review, tell, until_asked
from tests.support.waiting import until


@pytest.fixture
async def post(served):
    """Answers the hook "t" over HTTP, under an idempotency key."""
    await served.worker(review, twice, tell)
    async with httpx.AsyncClient(base_url=served.main.http_url, trust_env=False) as http:

        async def post(key, approved=True):
            headers = {"Idempotency-Key": key}
            return await http.post("/api/v1/hooks/t", json={"approved": approved}, headers=headers)

        yield post


@workflow
async def twice() -> list[bool]:
    return [(await approve.hook("t", prompt=f"{n}?").receive()).approved for n in (1, 2)]


async def asking(client, run_id):
    run = await client.start(review, ["t"], id=run_id)
    await until_asked(client, run)
    return run


async def test_a_repeat_does_not_answer_the_next_owner_of_the_token(served, post):
    first = await asking(served.client, "first")
    reply = await post("k")
    assert (reply.status_code, reply.json()["run_id"]) == (200, "first")
    await first.result()
    second = await asking(served.client, "second")
    repeat = await post("k")
    assert (repeat.status_code, repeat.json()) == (200, reply.json())
    assert (await post("new", approved=False)).json()["run_id"] == "second"
    assert (await second.result())[0] is False
    assert (await post("k")).json() == reply.json()


async def test_a_repeat_does_not_answer_the_same_runs_next_question(served, post):
    run = await served.client.start(twice)
    await until_asked(served.client, run)
    replies = await asyncio.gather(*(post("k") for _ in range(8)))
    assert {reply.status_code for reply in replies} == {200}
    assert (await until_asked(served.client, run)).prompt == "2?"
    assert (await post("k")).status_code == 200
    await served.client.resume("t", NO)
    assert await run.result() == [True, False]


async def test_another_answer_under_a_used_key_is_refused(served, post):
    first = await asking(served.client, "first")
    await post("k")
    other = await post("k", approved=False)
    assert "another answer under the same idempotency key" in other.json()["error"]["message"]
    assert (await first.result())[0] is True


async def test_an_answer_to_a_listed_hook_reaches_no_later_owner(served):
    client = served.client
    await served.worker(review, tell)
    first = await asking(client, "first")
    [seen] = await questions(client)
    await first.terminate()
    second = await asking(client, "second")
    with pytest.raises(HookClosed, match="hook 't'"):
        await client.resume("t", YES, since=seen.since)
    [current] = await until(lambda: questions(client))
    await client.resume("t", NO, since=current.since)
    assert (await second.result())[0] is False
