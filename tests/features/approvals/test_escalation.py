"""examples/escalation.py."""

import runpy
from types import SimpleNamespace

import pytest

from retoma import HookClosed, PermissionDenied
from retoma.testing import Environment
from tests.features.approvals.app import questions
from tests.support.paths import ROOT

example = SimpleNamespace(**runpy.run_path(str(ROOT / "examples/escalation.py")))


@pytest.fixture
async def office():
    sent, paid = [], []

    async def notify(person, text, token):
        sent.append((person, text.startswith("Reminder")))

    async def transfer(request):
        paid.append(request.cents)

    async def vote(person, approved, seat=None):
        await env.client_as(person).resume(f"payout:P:{seat or person}", {"approved": approved})
        await env.settle()

    fakes = {example.notify: notify, example.transfer: transfer}
    async with Environment(example.payout, replace=fakes) as env:
        run = await env.client.start("payout", {"id": "P", "cents": 900, "verified": True})
        await env.settle()
        yield SimpleNamespace(env=env, run=run, sent=sent, paid=paid, vote=vote)


@pytest.mark.parametrize(("approved", "result"), [(True, "paid"), (False, "refused")])
async def test_two_of_three_decide(office, approved, result):
    await office.vote("ana", approved)
    with pytest.raises(PermissionDenied):
        await office.vote("ana", approved, seat="ben")
    assert await office.run.query("tally") == {"ana": approved}
    await office.vote("chen", approved)
    assert (await office.run.describe()).result == result
    assert office.paid == [900] * approved
    assert await questions(office.env.client) == []


async def test_the_silent_are_reminded_and_then_replaced(office):
    await office.vote("ana", True)
    await office.vote("ben", False)
    await office.env.advance("5h")
    assert office.sent[3:] == [("chen", True)]
    await office.env.advance("20h")
    assert office.sent[4:] == [("farah", False)]
    with pytest.raises(HookClosed, match="expired"):
        await office.vote("chen", False)
    await office.vote("farah", True)
    assert await office.run.result() == "paid"


async def test_silence_pays_nothing(office):
    assert await office.run.result() == "refused"
    assert (len(office.sent), office.paid) == (12, [])
