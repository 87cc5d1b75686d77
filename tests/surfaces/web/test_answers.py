"""What the console's forms say of an answer is true, and a refused one loses nothing."""

import asyncio
import re
from html import unescape

import pytest
from playwright.async_api import expect
from pydantic import BaseModel

from retoma import Signal, Unavailable, workflow
from retoma_server.core.reading import Unread
from tests.support.waiting import until, until_explained
from tests.surfaces.web import payouts, shop
from tests.surfaces.web.browsing import PHONE, button, fits_the_screen, lose_the_reply
from tests.surfaces.web.test_pages import hidden_fields

APPROVE, REJECT = {"v.0": "true"}, {"v.0": "false"}
GOOD = {"v.1": " 2026-12-31\n", "v.2": "12.50", "v.3": "AB-1234", "v.5": "Checked <twice>"}
SATURDAY = {"v.1": "2027-01-02"}

hooks_and_signals = pytest.mark.parametrize("by_hook", [True, False], ids=["hook", "signal"])


@pytest.fixture
async def office(served):
    served.clerk = await served.worker(payouts, shop)
    return served


async def asking(client, flow, *args, id):
    run = await client.start(flow, *args, id=id)
    await until(lambda: questions(client, id))
    return run


async def questions(client, run_id=None):
    return [it.run_id async for it in client.approvals(run_id=run_id)]


async def says(http, form, path="/approvals"):
    """Send a form, and return the notice on the page that follows."""
    page = await http.post(path, data=form, follow_redirects=True)
    return unescape(re.search(r'class="notice \w+" role="status">(.*)</p>', page.text)[1])


def reasons(page):
    """The reasons beside the controls, by the control's name."""
    found = re.findall(r'class="problem" id="[^"]*-([\w.]+)">\s*<p>(.*)</p>', page.text)
    return {name: unescape(reason) for name, reason in found}


def typed(page):
    areas = re.findall(r'<textarea name="([\w.]+)"[^>]*>\n(.*?)</textarea>', page.text, re.DOTALL)
    lines = re.findall(r'<input name="(v[\d.]*)"[^>]* value="([^"]*)"', page.text)
    return {name: unescape(value) for name, value in areas + lines if value}


def fail_once(monkeypatch, api, method, *, after):
    """Have a call fail as it does when the database is lost, before or after it takes effect."""
    call = api.call

    async def failing(*arguments):
        monkeypatch.setattr(api, "call", call)
        if after:
            await call(*arguments)
        raise Unavailable("the database cannot be reached")

    monkeypatch.setattr(api, "call", lambda *it: (failing if it[0] == method else call)(*it))


@pytest.mark.parametrize("place", ["hook", "signal", "signal form"])
async def test_each_reason_is_beside_its_field_with_all_that_was_typed(office, http, place):
    run = await asking(office.client, payouts.pay, "A", place == "hook", id="A")
    await asking(office.client, payouts.pay, "B", True, id="B")
    path = "/runs/A/signal" if place == "signal form" else "/approvals"
    form = hidden_fields(await http.get(path))
    date, number = "year-month-day: 2026-12-31", "a number such as 12.50"
    for wrong, said in [
        ({"v.1": "01/12/2026"}, ["the day or the month may come first"]),
        ({"v.1": "2026-02-30"}, [date]),
        ({"v.1": ""}, ["Pay On needs a value"]),
        ({"v.2": "12,50,0"}, [number]),
        ({"v.2": "1,250"}, ["may separate thousands or decimals"]),
        ({"v.2": "€12.50"}, ["without its currency"]),
        ({"v.2": "-5"}, ["must be greater than 0"]),
        ({"v.3": "ab12"}, ["2 capital letters, then “-”, then 4 digits"]),
        ({"v.2": "0", "v.4": "13"}, ["greater than 0", "must be at most 12"]),
        ({"v.1": "soon", "v.2": "", "v.4": "two"}, [date, "needs a value", "such as 42"]),
        ({"v.1": "0", "v.4": "1.000"}, [date, "may separate thousands"]),
        (SATURDAY, ["Banks are closed on <that> day."]),
    ]:
        for pressed in (APPROVE, REJECT):
            page = await http.post(path, data=form | GOOD | wrong | pressed)
            assert page.status_code == 422 and sorted(reasons(page)) == sorted(wrong)
            assert all(text in reasons(page)[name] for name, text in zip(wrong, said, strict=True))
            assert typed(page) == {name: it for name, it in (GOOD | wrong).items() if it}
    page = await http.post(path, data=form | GOOD | REJECT | {"v.5": ""})
    assert "A rejection needs a comment." in page.text and not reasons(page)
    assert await questions(office.client) == ["A", "B"]
    assert "was sent" in await says(http, hidden_fields(page) | GOOD | APPROVE, path)
    assert await run.result() == "True 12.50 2026-12-31"
    said = await says(http, form | GOOD | APPROVE | {"v.2": "99"}, path)
    assert "You already approved this" in said and '"amount":"12.50"' in said


@hooks_and_signals
async def test_an_answer_that_is_refused_later_comes_back_in_its_place(office, http, by_hook):
    run = await asking(office.client, payouts.pay, "A", by_hook, id="A")
    await asking(office.client, payouts.pay, "B", by_hook, id="B")
    form = hidden_fields(await http.get("/approvals")) | GOOD | REJECT
    await office.stop(office.clerk)
    assert "was sent" in await says(http, form | SATURDAY)
    await office.worker(payouts)
    await until(lambda: questions(office.client, "A"))
    assert await questions(office.client) == ["A", "B"]
    for path in ("/approvals", "/runs/A"):
        page = await http.get(path)
        assert "(Reject) was checked later and not accepted" in page.text
        assert reasons(page) == {"v.1": "Banks are closed on <that> day."}
        assert typed(page) == GOOD | SATURDAY
    # The old form has been used, but "You already rejected this" would hide the refusal.
    page = await http.post("/approvals", data=form)
    assert "not accepted" in page.text and typed(page) == GOOD
    assert "was sent" in await says(http, hidden_fields(page) | GOOD | APPROVE)
    assert await run.result() == "True 12.50 2026-12-31"
    assert "not accepted: banks are closed" in await says(http, form)


@hooks_and_signals
async def test_a_form_answers_once_and_never_the_same_question_asked_again(office, http, by_hook):
    run = await asking(office.client, payouts.asks, 3, by_hook, [], id="A")
    used = {}
    for pressed, done in [(APPROVE, "approved"), (REJECT, "rejected"), (APPROVE, "approved")]:
        await until(lambda: questions(office.client))
        mine, theirs = [hidden_fields(await http.get("/approvals")) for _ in range(2)]
        assert "Your answer was sent" in await says(http, mine | pressed)
        used[mine["request"]] = mine, f"You already {done} this"
        used[theirs["request"]] = theirs, "Your answer was not used"
        if len(used) < 6:
            await until(lambda: questions(office.client))
        else:
            assert await run.result() == [True, False, True]
            await asking(office.client, payouts.asks, 1, by_hook, [], id="B")
        for form, said in used.values():
            for again in (APPROVE, REJECT, {}):
                assert said in await says(http, form | again)
    assert await questions(office.client) == ["B"]


@pytest.mark.parametrize("place", ["hook", "signal", "signal form"])
async def test_of_two_presses_at_once_each_is_told_the_truth(office, http, place):
    run = await asking(office.client, payouts.asks, 1, place == "hook", [], id="A")
    path = "/runs/A/signal" if place == "signal form" else "/approvals"
    form = hidden_fields(await http.get(path))
    replies = await asyncio.gather(*(http.post(path, data=form | it) for it in (APPROVE, REJECT)))
    (approved,) = await run.result()
    lost, won = [it.cookies["retoma_notice"] for it in replies][:: -1 if approved else 1]
    assert "was%20sent" in won and f"already%20{'approved' if approved else 'rejected'}" in lost


async def test_a_press_that_is_overtaken_is_told_what_the_other_said(office, http, monkeypatch):
    await asking(office.client, payouts.asks, 1, False, [], id="A")
    form, engine = hidden_fields(await http.get("/approvals")), office.main.engine
    apply = engine.apply

    async def overtaken(key, operation, **options):
        found = await apply(key, operation, **options)
        if isinstance(operation, Unread):
            monkeypatch.undo()
            await http.post("/approvals", data=form | APPROVE)
        return found

    monkeypatch.setattr(engine, "apply", overtaken)
    late = await http.post("/approvals", data=form | REJECT)

    assert "already%20approved" in late.cookies["retoma_notice"]


@pytest.mark.parametrize("after", [False, True], ids=["not stored", "stored"])
@pytest.mark.parametrize("path", ["/approvals", "/runs/A/signal"])
async def test_an_unknown_outcome_keeps_the_form(office, http, monkeypatch, path, after):
    run = await asking(office.client, payouts.collects, 2, id="A")
    form = hidden_fields(await http.get(path)) | APPROVE | {"v.1": "Fine\nby me"}
    fail_once(monkeypatch, office.main.api, "Signal", after=after)
    page = await http.post(path, data=form)
    assert page.status_code == 503 and "It is not known whether" in page.text
    assert typed(page) == {"v.1": "Fine\nby me"}
    # Not even the question can be read this time.
    reading = "Approvals" if path == "/approvals" else "Describe"
    fail_once(monkeypatch, office.main.api, reading, after=False)
    page = await http.post(path, data=hidden_fields(page) | typed(page) | APPROVE)
    assert page.status_code == 503 and "It is not known whether" in page.text
    kept = dict(re.findall(r'type="hidden" name="([\w.]+)" value="([^"]*)"', page.text))
    assert kept == form
    assert ("You already approved this" if after else "was sent") in await says(http, kept, path)
    await run.signal(shop.approve, shop.Decision(approved=False))
    assert await run.result() == [True, False]


async def test_a_form_of_a_deleted_run_leaves_its_successor_alone(office, http):
    run = await asking(office.client, payouts.asks, 1, False, [], id="A")
    card, signal = [hidden_fields(await http.get(it)) for it in ("/approvals", "/runs/A/signal")]
    await says(http, card | APPROVE)
    await run.result()
    await run.delete()
    assert "has been deleted" in await says(http, card | APPROVE)
    await asking(office.client, payouts.asks, 1, False, [], id="A")
    assert "has been deleted" in await says(http, card | APPROVE)
    for action in ("signal", "cancel", "terminate", "fork"):
        assert (await http.post(f"/runs/A/{action}", data=signal | APPROVE)).status_code == 404
    assert await questions(office.client) == ["A"]


async def test_a_deploy_that_reorders_fields_does_not_swap_what_was_typed(served, http):
    class Before(BaseModel):
        payer: str
        payee: str

    class After(BaseModel):
        payee: str
        payer: str

    def taking(kind):
        parties = Signal("parties", kind)

        @workflow(name="transfer", signals=[parties])
        async def transfer() -> str:
            return (await parties.receive()).payer

        return transfer

    worker = await served.worker(taking(Before))
    run = await asking(served.client, "transfer", id="A")
    form = hidden_fields(await http.get("/runs/A/signal"))
    await served.stop(worker)
    await served.worker(taking(After))

    async def deployed():
        page = (await http.get("/runs/A/signal")).text
        return page.index("Payee") < page.index("Payer")

    await until(deployed)
    page = await http.post("/runs/A/signal", data=form | {"v.0": "buyer", "v.1": "seller"})
    assert "has changed since this form was opened" in page.text
    await run.signal("parties", {"payer": "buyer", "payee": "seller"})
    assert await run.result() == "buyer"


async def test_other_buttons_say_what_a_repeat_did(office, http, monkeypatch):
    client, api = office.client, office.main.api
    await until_explained(await client.start(shop.refund, "A", id="A"), "hook")
    await client.schedule("nightly", shop.naps, cron="@yearly")
    for method, path, form, again in [
        ("Fork", "/runs/A/fork", {"step": "1"}, "You already forked A"),
        ("TriggerSchedule", "/schedules/trigger", {"schedule": "nightly"}, "You already started"),
        ("PauseSchedule", "/schedules/pause", {"schedule": "nightly"}, "been paused already"),
        ("ResumeSchedule", "/schedules/resume", {"schedule": "nightly"}, "been resumed already"),
        ("Cancel", "/runs/A/cancel", {"reason": "Twice"}, "told to stop already"),
    ]:
        fail_once(monkeypatch, api, method, after=True)
        page = await http.post(path, data=form | {"request": "once"})
        assert "It is not known whether" in page.text
        assert again in await says(http, hidden_fields(page), path)
    assert len([it async for it in client.runs()]) == 3

    # Somebody else resumes the schedule between a pause and its repeat.
    pause = {"schedule": "nightly", "request": "twice"}
    await says(http, pause, "/schedules/pause")
    await says(http, {"schedule": "nightly"}, "/schedules/resume")
    assert "and it was then resumed" in await says(http, pause, "/schedules/pause")

    # The run ends by itself between the console's look at it and its call.
    run, call = await asking(client, shop.tally, 1, id="B"), api.call

    async def late(*arguments):
        await run.signal(shop.counted, shop.Count(units=1))
        await run.result()
        return await call(*arguments)

    monkeypatch.setattr(api, "call", lambda *it: (late if it[0] == "Terminate" else call)(*it))
    assert await says(http, {}, "/runs/B/terminate") == "The run had ended already."


async def test_a_reviewer_corrects_an_answer_on_its_card(office, new_page):
    run = await asking(office.client, payouts.pay, "A", True, id="A")
    await asking(office.client, payouts.pay, "B", True, id="B")
    page = await new_page(viewport=PHONE)
    await page.goto("/approvals")
    card = page.locator(".approval").first
    day, amount = card.get_by_label("Pay On"), card.get_by_label("Amount")
    await day.fill("0026-12-31")
    await amount.fill("12,50")
    await card.get_by_label("Reference").fill("AB-1234")
    await button(card, "Approve").click()
    await expect(day).to_have_accessible_description(re.compile("in the year 26"))
    await expect(day).to_be_focused()
    await expect(amount).to_have_value("12,50")
    assert await fits_the_screen(page)

    await office.stop(office.clerk)
    await day.fill("2027-01-02")
    await amount.fill("12.50")
    await button(card, "Approve").click()
    await expect(card).to_contain_text("Your answer was sent")
    await office.worker(payouts)
    await expect(day).to_have_accessible_description("Banks are closed on <that> day.")
    await expect(card).not_to_contain_text("was sent")
    await day.fill("2027-01-04")
    await button(card, "Approve").click()
    assert await run.result() == "True 12.50 2027-01-04"
    await expect(page.locator(".approval h2")).to_have_text(["Pay A?", "Pay B?"])


@hooks_and_signals
async def test_reject_after_a_lost_reply_to_approve(office, new_page, by_hook):
    run = await asking(office.client, payouts.asks, 2, by_hook, [], id="A")
    page = await new_page()
    await page.goto("/runs/A")

    await page.route("**/approvals", lose_the_reply, times=1)
    await button(page, "Approve").click()
    await expect(page.get_by_role("alert")).to_contain_text("not known whether this arrived")
    # A refresh brings the next question, which looks just the same.
    await expect(button(page, "Reject")).to_have_count(2)
    await button(page, "Reject").first.click()
    await expect(page.get_by_text("You already approved this")).to_be_visible()
    await button(page, "Approve").click()
    assert await run.result() == [True, True]


async def test_a_form_that_is_sent_again_after_a_restart_is_known(office, http):
    run = await asking(office.client, payouts.asks, 1, False, [], id="A")
    form = hidden_fields(await http.get("/approvals")) | APPROVE
    await says(http, form)
    await run.result()
    await office.client.start(payouts.asks, 1, False, [], id="A", if_ended="restart")
    await until(lambda: questions(office.client))

    assert "You already answered this" in await says(http, form)
    assert await questions(office.client) == ["A"]
