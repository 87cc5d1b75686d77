"""The real `ai` package reads replies from the HTTP API, and from the app in the docs."""

import json
import random

import httpx
import pytest

from retoma._payloads.ui_stream import UiStream
from retoma.v1.history_pb2 import REPLY_STATUS_COMPLETED, Chunk, Payload
from retoma.v1.run_service_pb2 import ReplyDescription, ReplyPage
from tests.support.asgi import serving
from tests.support.waiting import until
from tests.surfaces.browsers import desk, recipe
from tests.surfaces.browsers.tabs import parts_of, shows

# The first to run may have to fetch Node.
pytestmark = pytest.mark.timeout(600)

LOOKED = ("tool-look", "output-available", [4200])
ASKING = ("tool-pay", "approval-requested", None)


@pytest.fixture
async def follow(served, ai):
    """Sends a message, unless it has been sent, and opens a tab on its reply."""
    await served.worker(desk)

    async def follow(tab, text, server=served.main):
        run = await served.client.start(desk.chat, [], id="a/b", update=(desk.ask, text), key=text)
        await ai("follow", tab, f"{server.http_url}/api/v1/runs/a%2Fb/replies/{text}/ui", text)
        return run.reply(text)

    return follow


async def test_a_failed_attempt_disappears_and_all_else_stays(ai, follow):
    await follow("live", "stumble")
    failing = ["wrong", ("tool-guess", "input-available", None)]
    await shows(ai, "live", ["first", LOOKED, *failing])
    desk.opened.add("beside")
    await shows(ai, "live", ["first", LOOKED, *failing, "beside"])
    desk.opened.add("stumble")
    await shows(ai, "live", ["first", LOOKED, "beside", "right"])
    await follow("refreshed", "stumble")
    await shows(ai, "refreshed", ["first", LOOKED, "beside", "right"])
    desk.opened.add("slow")

    whole = ["first", LOOKED, "beside at last", "right"]
    await shows(ai, "live", whole, "ready")
    await follow("late", "stumble")
    for name in ("live", "refreshed", "late"):
        tab = await shows(ai, name, whole, "ready")
        question, reply = tab["messages"]
        assert (question["id"], reply["id"]) == ("stumble", "reply-stumble")
        assert reply["metadata"] == {"status": "completed"}
        assert {part["state"] for part in reply["parts"] if part["type"] == "text"} == {"done"}
        assert tab["toolCalls"] == []


async def test_each_ending_shows_and_a_lost_server_is_not_one(served, ai, follow):
    await follow("quiet", "quiet")
    await shows(ai, "quiet", ["only returned"], "ready")

    await follow("crash", "crash")
    tab = await shows(ai, "crash", ["first"], "error")
    assert tab["error"] == "The reply failed."
    assert tab["messages"][-1]["metadata"] == {"status": "failed"}

    other = await served.server()
    reply = await follow("cut", "slow", other)
    await follow("stopped", "slow")
    for name in ("cut", "stopped"):
        await shows(ai, name, ["first", "slow"])
    await served.stop(other)
    tab = await shows(ai, "cut", ["first", "slow"], "error")
    assert "metadata" not in tab["messages"][-1]
    await reply.cancel()
    tab = await shows(ai, "stopped", ["first", "slow"], "ready")
    assert tab["messages"][-1]["metadata"] == {"status": "cancelled"}

    reply = await follow("asking", "refund")
    await shows(ai, "asking", ["first", ASKING])
    await reply.cancel()
    unanswered = ("tool-pay", "output-error", "The reply ended without this call's result.")
    await shows(ai, "asking", ["first", unanswered], "ready")


async def test_the_app_in_the_docs_sends_resumes_approves_and_stops(served, ai, monkeypatch):
    monkeypatch.setenv("RETOMA_ADDRESS", served.main.address)
    await served.worker(desk)
    async with (
        serving(recipe.backend()) as url,
        httpx.AsyncClient(base_url=url, headers={"User": "ana"}, trust_env=False) as http,
    ):
        await ai("visit", "old", f"{url}/chats/1", "ana")
        await ai("send", "old", "refund")
        asked, _ = (await shows(ai, "old", ["first", ASKING]))["messages"]
        await ai("hangUp", "old")
        await shows(ai, "old", ["first", ASKING], "ready")
        await ai("resume", "old")
        await ai("visit", "new", f"{url}/chats/1", "ana", [asked])
        await ai("resume", "new")
        call = (await shows(ai, "new", ["first", ASKING]))["messages"][-1]["parts"][-1]

        answer = {"token": call["approval"]["id"], "approved": True}
        (await http.post("/chats/1/approve", json=answer, timeout=60)).raise_for_status()
        for name in ("old", "new"):
            tab = await shows(
                ai, name, ["first", ("tool-pay", "output-available", "paid")], "ready"
            )
            assert len(tab["messages"]) == 2
        assert desk.paid == [42]

        await ai("send", "new", "slow")
        key = (await shows(ai, "new", ["first", "slow"]))["messages"][-2]["id"]
        (await http.post("/chats/1/stop", json={"key": key}, timeout=60)).raise_for_status()
        await shows(ai, "new", ["first", "slow"], "ready")

        await ai("send", "new", "refund")
        await shows(ai, "new", ["first", ASKING])
        await http.post("/chats/1/approve", json=answer | {"approved": False}, timeout=60)
        tab = await shows(ai, "new", ["first", ("tool-pay", "output-denied", None)], "ready")
        assert len(tab["messages"]) == 6 and desk.paid == [42]

        await ai("visit", "ben", f"{url}/chats/1", "ben", [asked])
        await ai("resume", "ben")

        async def refused():
            return (tab := await ai("look", "ben"))["status"] == "error" and tab

        assert (await until(refused))["messages"] == [asked]


def chunk(source, value=None):
    stream = "tools" if isinstance(value, dict) else "default"
    payload = None if value is None else Payload(json=json.dumps(value))
    return Chunk(source=source, stream=stream, value=payload, reset=value is None)


def body_of(pages):
    stream, ended = UiStream("key"), ReplyDescription(status=REPLY_STATUS_COMPLETED)
    pages = [*(ReplyPage(chunks=page) for page in pages), ReplyPage(outcome=ended)]
    return stream.start() + "".join(map(stream.events_of, pages))


async def test_any_mix_of_attempts_ends_as_if_the_failed_ones_had_never_run(ai):
    bodies, words = [], []
    for seed in range(100):
        draw, live, chunks = random.Random(seed), ["workflow", "a#0", "b#0"], []
        for number in range(1, 30):
            source, call = draw.choice(live), {"id": draw.choice("xy")}
            reports = [{"name": "tool"}, {"output": number}, {"error": "no"}, {"approved": False}]
            reports += [{"approval": f"token-{number}"}, {"approved": True}]
            if source != "workflow" and draw.random() < 0.15:
                chunks.append(chunk(source))
                live[live.index(source)] = f"{source[0]}#{number}"
            else:
                chunks.append(
                    chunk(source, draw.choice([f"{number} ", call | draw.choice(reports)]))
                )
        kept = [it for it in chunks if it.source in live]
        cut = draw.randrange(len(chunks))
        pagings = [[kept], [[it] for it in chunks], [chunks[:cut], chunks[cut:]]]
        bodies += map(body_of, pagings)
        texts = (json.loads(it.value.json) for it in kept if it.stream == "default")
        words.append(sorted("".join(texts).split()))

    messages = await ai("read", bodies)

    for seed, expected in enumerate(words):
        clean, *others = messages[seed * 3 : seed * 3 + 3]
        assert others == [clean, clean], seed
        text = "".join(part for part in parts_of(clean) if isinstance(part, str))
        assert sorted(text.split()) == expected, seed


async def test_odd_text_and_values_reach_the_browser(ai):
    text = "a\n\ndata: [DONE]\r\n\u2028<b>é😀"
    chunks = [chunk("workflow", text)]
    # The second call has the id of the first, and the SDK's parser refuses the keys of both.
    outputs = [{"__proto__": 1}, {"constructor": {"prototype": 1}}]
    for output in outputs:
        chunks.append(chunk("workflow", {"id": "1", "name": "fetch", "output": output}))

    (message,) = await ai("read", [body_of([chunks])])

    calls = [("tool-fetch", "output-available", json.dumps(it)) for it in outputs]
    assert parts_of(message) == [text, *calls]


async def test_each_result_shows_on_the_call_that_it_is_of(ai):
    def pay(source, cents):
        return chunk(source, {"id": "1", "name": "pay", "input": cents})

    def report(source, **fields):
        return chunk(source, {"id": "1", **fields})

    scripts = [
        # Two activities number their calls alike.
        [pay("a#1", 1), pay("b#1", 2), report("a#1", output=1), report("b#1", output=2)],
        # An activity reports on the workflow's call, while another has a call of its own.
        [pay("workflow", 1), pay("b#1", 2), report("a#1", output=1), report("b#1", output=2)],
        # The workflow gave up on a payment that then went through, or just after it had.
        [pay("workflow", 1), report("workflow", error="late"), report("a#1", output=1)],
        [pay("workflow", 1), report("a#1", output=1), report("workflow", error="late")],
    ]

    messages = await ai("read", [body_of([script]) for script in scripts])

    shown = [[(it["input"], it.get("output")) for it in each["parts"][1:]] for each in messages]
    assert shown == [[(1, 1), (2, 2)], [(1, 1), (2, 2)], [(1, 1)], [(1, 1)]]


async def test_an_integer_that_javascript_would_round_keeps_its_digits(ai):
    numbers = [2**53 - 1, 2**53 + 1, -(10**400)]
    call = {"id": "1", "name": "pay", "input": {"accounts": numbers}, "output": numbers[1]}

    (message,) = await ai("read", [body_of([[chunk("workflow", call)]])])

    part = message["parts"][-1]
    assert part["input"] == {"accounts": [numbers[0], str(numbers[1]), str(numbers[2])]}
    assert part["output"] == str(numbers[1])


async def test_an_edited_message_does_not_get_the_old_reply(served, ai, monkeypatch):
    monkeypatch.setenv("RETOMA_ADDRESS", served.main.address)
    await served.worker(desk)
    async with serving(recipe.backend()) as url:
        await ai("visit", "tab", f"{url}/chats/1", "ana")
        await ai("send", "tab", "quiet")
        asked, _ = (await shows(ai, "tab", ["only returned"], "ready"))["messages"]
        await ai("regenerate", "tab")
        await shows(ai, "tab", ["only returned"], "ready")

        await ai("edit", "tab", asked["id"], "something else")

        tab = await ai("look", "tab")
        assert tab["status"] == "error" and len(tab["messages"]) == 1
