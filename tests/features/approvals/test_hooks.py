import asyncio

import pytest

from retoma import (
    HookClosed,
    InvalidPayload,
    PermissionDenied,
    RunFailed,
    Unauthenticated,
    continue_as_new,
    step,
    workflow,
)
from retoma_server.api import tokens
from tests.features.approvals.app import (
    NO,
    SHOUT,
    YES,
    approve,
    go,
    questions,
    rejections,
    review,
    tell,
    told,
    until_asked,
)
from tests.support.waiting import until, until_described


async def test_a_taken_token_is_refused_before_anybody_is_told(app):
    await app.worker(review, tell)
    client = app.client
    owners = [await client.start(review, [token], id=f"owner-{token}") for token in "ab"]
    await until(lambda: len(told) == 2)
    refusals = await client.execute(review, ["a", "b"])
    assert ["'owner-a'" in refusals[0], "'owner-b'" in refusals[1]] == [True, True]
    assert sorted(told) == ["a", "b"]

    assert (await client.resume("a", YES)).id == "owner-a"
    assert await owners[0].result() == [True, "", None]
    heir = await client.start(review, ["b", "a"])
    assert (await until_asked(client, heir)).token == "a"


async def one_owner_each(client, runs, count):
    async def all_decided():
        ended = [run async for run in client.runs(status="completed")]
        return len(ended) == len(runs) - count and len(told) >= count

    await until(all_decided, pause=0.05)
    assert len(told) == len(set(told)) == count
    for question in await questions(client):
        assert (await client.resume(question.token, YES)).id == question.run_id
    results = await asyncio.gather(*(run.result() for run in runs))
    assert results.count([True, "", None]) == count


async def test_of_runs_that_race_in_one_commit_one_owns_the_token(served):
    runs = await asyncio.gather(*(served.client.start(review, [f"t{n % 2}"]) for n in range(10)))
    # It polls them all at once, and reports their first turns together.
    await served.worker(review, tell)
    await one_owner_each(served.client, runs, 2)


async def test_across_two_servers_one_run_owns_the_token_and_one_reviewer_wins(served):
    clients = [served.client, await served.connect(await served.server())]
    for client in clients:
        await served.worker(review, tell, client=client)
    starts = (client.start(review, [f"t{n}"]) for n in range(10) for client in clients)
    await one_owner_each(served.client, await asyncio.gather(*starts), 10)

    async def contest(token):
        run = await served.client.start(review, [token])
        await until_asked(served.client, run)
        ana, ben = await asyncio.gather(
            clients[0].resume(token, YES, on_behalf_of="ana"),
            clients[1].resume(token, NO, on_behalf_of="ben"),
            return_exceptions=True,
        )
        approved, _, winner = await run.result()
        won, lost = (ana, ben) if approved else (ben, ana)
        assert (won.id, winner) == (run.id, "ana" if approved else "ben")
        assert isinstance(lost, HookClosed)
        assert "already answered" in str(lost)
        assert str(lost).endswith(f"on behalf of {winner}")

    await asyncio.gather(*map(contest, "abcde"))


async def test_a_yes_that_comes_while_the_reviewer_is_being_told_is_kept(app):
    async def answer_at_once() -> None:
        await app.client.resume("fast", YES)

    @workflow
    async def hasty() -> bool:
        hook = approve.hook("fast")
        await step("tell", answer_at_once)
        return await hook.receive(timeout=0) == await hook.receive() == YES

    await app.worker(hasty)
    assert await app.client.execute(hasty) is True


@workflow
async def brief() -> bool:
    return await approve.hook("brief", expires=1).receive() is None


async def test_an_expired_hook_refuses_its_answer_with_no_worker_up(served):
    worker = await served.worker(brief)
    run = await served.client.start(brief)

    async def has_asked():
        return "hook" in [event.kind for event in await run.history()]

    async def is_gone():
        return not await questions(served.client)

    await until(has_asked)
    await served.stop(worker)
    await until(is_gone)
    with pytest.raises(HookClosed, match="has expired"):
        await served.client.resume("brief", YES)
    await served.worker(brief)
    assert await run.result() is True


async def test_an_answer_accepted_in_time_wins_though_no_worker_was_up(served):
    worker = await served.worker(review, tell)
    run = await served.client.start(review, ["t"])
    await until_asked(served.client, run)
    await served.stop(worker)
    await served.client.resume("t", YES)
    await served.worker(review, tell)
    assert await run.result() == [True, "", None]


async def test_a_token_is_no_credential(cluster):
    server = await cluster.server(auth=True)

    async def client_of(name, role, namespace="default"):
        secret = await tokens.create(server.engine.store.tokens, name, role, namespace)
        return await cluster.connect(server, token=secret)

    fleet = await client_of("fleet", "worker")
    await cluster.worker(review, tell, client=fleet)
    run = await fleet.start(review, ["t"], 3600, ["ana", "ben"])
    await until(lambda: told)

    with pytest.raises(Unauthenticated):
        await (await cluster.connect(server)).resume("t", NO)
    for name, role in [("eve", "approver"), ("root", "admin")]:
        with pytest.raises(PermissionDenied, match=f"{name} may not answer .* allows ana, ben"):
            await (await client_of(name, role)).resume("t", NO, on_behalf_of="ana")
    with pytest.raises(HookClosed, match="no hook"):
        await (await client_of("ben", "approver", "elsewhere")).resume("t", NO)

    ana = await client_of("ana", "approver")
    await ana.resume("t", YES, on_behalf_of="her team")
    assert await run.result() == [True, "ana", "her team"]
    with pytest.raises(HookClosed, match="already answered by ana on behalf of her team"):
        await ana.resume("t", NO)


async def test_an_empty_allow_does_not_let_everybody_in(env):
    with pytest.raises(RunFailed, match="allows nobody"):
        await env.client.execute(review, ["t"], 60, [])


async def test_an_invalid_answer_does_not_use_up_the_hook(app):
    worker = await app.worker(review, tell)
    run = await app.client.start(review, ["t"])
    first = await until_asked(app.client, run)
    with pytest.raises(InvalidPayload, match="at 'approved'"):
        await app.client.resume("t", {"approved": "perhaps"})
    await until_described(run, lambda it: [step.kind for step in it.pending] == ["hook"])
    await app.stop(worker)
    await app.client.resume("t", SHOUT)
    await app.worker(review, tell)
    [reason] = await until(lambda: rejections(run))
    assert "do not shout" in reason
    again = await until_asked(app.client, run)
    assert (again.token, again.prompt) == ("t", "Well?")
    assert abs(again.until - first.until).total_seconds() < 0.001
    await app.client.resume("t", YES)
    assert await run.result() == [True, "", None]
    assert told == ["t"]


@workflow
async def ending(how: str) -> None:
    hook = approve.hook("t") if how != "continued" else None
    await go.receive()
    if how == "close":
        hook.close()
        assert (await hook.receive(), hook.sender) == (None, None)
    elif how == "continue":
        continue_as_new("continued")
    elif how == "fail":
        raise ValueError(how)
    if how != "return":
        await go.receive()


@pytest.mark.parametrize("how", ["close", "return", "fail", "continue", "cancel", "terminate"])
async def test_however_a_hook_ends_it_says_so_and_frees_its_token(env, how):
    run = await env.client.start(ending, how)
    await env.settle()
    await (getattr(run, how)() if how in ("cancel", "terminate") else run.signal(go))
    await env.settle()
    with pytest.raises(HookClosed, match=f"was closed: .*{run.id}"):
        await env.client.resume("t", YES)
    assert ((await run.describe()).status == "failed") == (how == "fail")
    await env.client.start(review, ["t"])
    await env.settle()
    assert told == ["t"]


@workflow
async def rounds() -> list[bool]:
    approve.hook("t").close()
    answers = [(await approve.hook("t").receive()).approved for _ in range(2)]
    if answers == [True, False]:
        approve.hook("t")
        approve.hook("t")
    return answers


async def test_a_run_may_use_its_token_again_but_not_twice_at_once(env):
    run = await env.client.start(rounds, id="rounds")
    for answer in (YES, NO):
        await env.settle()
        await env.client.resume("t", answer)
    with pytest.raises(RunFailed, match="open hook of run 'rounds'"):
        await run.result()
