"""A parent says which descendant holds it up."""

from retoma import Budget
from retoma.v1 import run_service_pb2 as service
from retoma_server.api import holdups
from retoma_server.api.caller import Caller
from retoma_server.cli.commands.show import is_stuck
from tests.features.workflows import stuck
from tests.support.waiting import until, until_described, until_explained


async def test_each_obstacle_is_named_and_the_gravest_is_explained(served):
    await served.worker(*stuck.ALL)
    fates = ["asleep", "budget", "person", "unserved", "blocked", "blocked"]
    run = await served.client.start(stuck.branch, "r", 1, fates, id="r", budget=Budget(usd=1))

    async def all_stuck():
        it = await served.main.api.call("Describe", Caller(), service.RunRequest(id="r"))
        return [each.runs for each in it.held_up_by] == [2, 1, 1, 1] and it

    await until(all_stuck)
    # Both of the budget's steps wait until the first has been given its hold.
    await until_explained(served.client.run("r.b.1"), "attempt 1 of think")
    described = await until(all_stuck)
    blocked, unserved, person, budget = described.held_up_by
    assert (blocked.obstacle, blocked.run_id[:4]) == (service.OBSTACLE_BLOCKED, "r.b.")
    assert (unserved.run_id, unserved.steps) == ("r.b.3", [1, 4])
    assert "has no worker. Nobody is polling for activity 'unserved'" in unserved.explanation
    assert person.explanation.startswith("Its descendant 'r.b.2' is waiting for an answer to hook")
    assert budget.explanation.endswith("'r.b.1' is waiting for room for think under its budget.")
    assert is_stuck(described) and not described.partly_checked
    assert (await run.describe()).explanation.startswith(
        f"Waiting for child 'r.b'. Its descendant {blocked.run_id!r} is blocked: charge has used up"
    )


async def test_a_child_that_is_no_longer_awaited_holds_nothing_up(served):
    await served.worker(*stuck.ALL)
    run = await served.client.start(stuck.lets_go)
    await until_explained(run, "Its child 'left' is blocked")
    await run.signal(stuck.approve, True)
    described = await until_described(run, lambda it: len(it.pending) == 1)
    assert "left" not in described.explanation
    assert (await served.client.run("left").describe()).status == "blocked"


async def test_a_tree_too_large_to_check_does_not_pass_for_healthy(served, monkeypatch):
    await served.worker(*stuck.ALL)
    monkeypatch.setattr(holdups, "MOST_RUNS", 2)
    run = await served.client.start(stuck.branch, "r", 4, ["blocked"])
    described = await until_explained(run, "Not all of its descendants were checked")
    assert "blocked" not in described.explanation
