"""Each sender's rules, with no server."""

import json
import time
from urllib.parse import urlencode

import pytest
from standardwebhooks import Webhook

from retoma import InvalidArgument, InvalidPayload, Unauthenticated
from retoma.v1.triggers_pb2 import Scheme, WebhookKey, WebhookState
from retoma_server.core import webhooks
from retoma_server.core.senders import SENDERS
from retoma_server.core.senders.base import Delivery, Handshake, Request, Stale
from tests.features.triggers import senders
from tests.features.triggers.senders import FORM, SECRET, SIGNERS, secret_for

BODY = '{"id": "d-1", "event_id": "d-1", "text": "año", "big": 12345678901234567890.10}'


def read(scheme, body, headers, secret=SECRET, address=""):
    sender = SENDERS[Scheme.Value(f"SCHEME_{scheme.upper()}")]
    request = Request({k.lower(): v for k, v in headers.items()}, body.encode(), address)
    return sender.read(request, [sender.key_of(secret)], time.time())


@pytest.mark.parametrize("scheme", SIGNERS)
def test_only_the_signed_body_under_the_secret_passes(scheme):
    sign = SIGNERS[scheme]
    text, id = read(scheme, BODY, sign(BODY))
    assert id == "d-1" and text.endswith(BODY[1:])
    wrong = [(BODY + " ", sign(BODY)), (BODY, sign(BODY, secret_for("other"))), (BODY, {})]
    for name in sign(BODY).keys() - {"X-GitHub-Delivery", "X-GitHub-Event"}:
        wrong += [(BODY, sign(BODY) | {name: odd}) for odd in ("", "1", "t=,v1=é", "v1,\udcff")]
    for body, headers in wrong:
        with pytest.raises(Unauthenticated):
            read(scheme, body, headers)


@pytest.mark.parametrize("scheme", ["stripe", "slack", "standard"])
def test_a_signature_lasts_five_minutes(scheme):
    for age in (200, -290):
        assert read(scheme, BODY, SIGNERS[scheme](BODY, age=age)).id == "d-1"
    for age in (302, -400):
        with pytest.raises(Stale):
            read(scheme, BODY, SIGNERS[scheme](BODY, age=age))


def test_one_good_signature_among_several_is_enough_but_only_in_its_own_scheme():
    [good] = senders.stripe(BODY).values()
    assert read("stripe", BODY, {"Stripe-Signature": good.replace("v1=", "v0=a,v1=b,v1=")}).id
    with pytest.raises(Unauthenticated):
        read("stripe", BODY, {"Stripe-Signature": good.replace("v1=", "v0=")})
    headers = senders.standard(BODY)
    headers["webhook-signature"] = f"v1a,AAAA v1,AAAA {headers['webhook-signature']}"
    assert read("standard", BODY, headers).id
    assert read("standard", BODY, {k.replace("webhook", "svix"): v for k, v in headers.items()}).id


def test_the_example_in_githubs_manual_passes_the_check():
    headers = senders.github("", kind="ping")
    headers["X-Hub-Signature-256"] = (
        "sha256=757107ea0eb2509fc211221cce984b8a37570b6d7586c22c46f4379c8b043e17"
    )
    assert read("github", "Hello, World!", headers, "It's a Secret to Everybody") == Handshake()


@pytest.mark.parametrize("payload", [{}, {"action": "opened", "title": "a&b=ñ+"}])
def test_github_may_send_a_form_and_its_kind_of_event_becomes_a_field(payload):
    form = urlencode({"payload": json.dumps(payload)})
    text, _ = read("github", form, senders.github(form) | FORM)
    assert json.loads(text) == {"github_event": "issues", **payload}


def test_slack_has_handshakes_commands_and_interactions():
    def slack(body, headers=FORM):
        return read("slack", body, senders.slack(body) | headers)

    challenge = '{"type": "url_verification", "challenge": "abc"}'
    assert slack(challenge, {}) == Handshake("abc")
    with pytest.raises(Unauthenticated):
        read("slack", challenge, {})
    assert read("slack", "token=x&ssl_check=1", FORM) == Handshake()
    command = {"command": "/refund", "text": "a&ssl_check=1", "trigger_id": "t-1"}
    text, id = slack(urlencode(command))
    assert (json.loads(text), id) == (command, "t-1")
    pressed = '{"type": "block_actions", "trigger_id": "t-2"}'
    assert slack(urlencode({"payload": pressed})) == Delivery(pressed, "t-2")
    assert slack('{"type": "a"}', {}).id != slack('{"type": "b"}', {}).id


def test_a_standard_sender_accepts_the_answer_to_its_challenge():
    answer = read("standard", "", {"webhook-challenge": "abc"}).headers
    assert answer == {
        "webhook-challenge-response": Webhook(SECRET).endpoint_verification_response("abc")
    }


def test_a_secret_address_takes_json_a_form_or_nothing():
    def url(body, headers, address=SECRET):
        return read("url", body, headers, address=address)

    assert url('{"a": 1}', FORM | {"Idempotency-Key": "k"}) == Delivery('{"a": 1}', "k")
    assert url("a=1&b=&a=2", FORM) == Delivery('{"a":["1","2"],"b":""}', "")
    assert url("", {}) == Delivery("true", "")
    with pytest.raises(InvalidPayload, match="form cannot be read"):
        url("a=%ff", FORM)
    for address in ("", SECRET[:-1], "\udcff"):
        with pytest.raises(Unauthenticated):
            url("{}", {}, address)


@pytest.mark.parametrize(
    ("scheme", "secret"),
    [
        ("stripe", "sk_live_1"),
        ("stripe", "whsec_a1 (^C to quit)"),
        ("slack", "SLACK_SIGNING_SECRET=8f742231"),
        ("slack", '"8f742231"'),
        ("slack", "xoxb-1-a"),
        ("standard", "whpk_AAAA"),
        ("url", "short"),
    ],
)
def test_a_secret_of_the_wrong_kind_is_refused_and_not_quoted(scheme, secret):
    with pytest.raises(InvalidArgument, match="will not do") as refusal:
        read(scheme, "", {}, secret)
    assert secret not in str(refusal.value)


def test_a_rotation_shortens_but_never_lengthens_the_life_of_earlier_secrets():
    state = WebhookState(keys=[WebhookKey(key=b"a")])
    webhooks.rotate(state, b"b", 100, now=1000)
    webhooks.rotate(state, b"c", 500, now=1050)
    assert webhooks.live_keys(state, 1099) == [b"c", b"b", b"a"]
    assert webhooks.live_keys(state, 1100) == [b"c", b"b"]
    assert webhooks.described(state, 1100).overlap_until == 1550
    webhooks.rotate(state, b"c", 0, now=1200)
    assert webhooks.live_keys(state, 1200) == [b"c"]
