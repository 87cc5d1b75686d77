"""Defines what a sender's rules must say, and holds the checks that several share."""

import hmac
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar
from urllib.parse import parse_qsl

from msgspec import Struct
from msgspec.json import decode, encode

from retoma._shared.errors import InvalidArgument, InvalidPayload, Unauthenticated

T = TypeVar("T", bound=Struct)

# Stripe, Slack and Standard Webhooks all allow five minutes.
TOLERANCE = 300
_MOST_FORM_FIELDS = 1000


class Stale(Unauthenticated):
    """A delivery is signed properly, but too long ago, so it may be a recording."""


class Request(NamedTuple):
    """Holds a request to a webhook."""

    # With names in lower case.
    headers: Mapping[str, str]
    body: bytes
    # What follows the webhook's name in the address.
    secret: str = ""


class Delivery(NamedTuple):
    """Holds an event to publish, as JSON text."""

    text: str
    # A repeat has the same. It is empty if the sender has given none.
    id: str


class Handshake(NamedTuple):
    """Holds the answer to a request that only tests the address, and publishes nothing."""

    text: str = ""
    headers: Mapping[str, str] = {}


class Sender:
    """Holds the rules of one kind of sender."""

    def key_of(self, secret: str) -> bytes:
        """Return what is stored of a secret, or refuse one that this sender cannot have given."""
        return secret.encode()

    def read(self, request: Request, keys: Sequence[bytes], now: float) -> Delivery | Handshake:
        """Check that one of `keys` vouches for a request, and only then read its body."""
        raise NotImplementedError


def header(request: Request, name: str) -> str:
    if not (value := request.headers.get(name.lower(), "")):
        raise Unauthenticated(
            f"the request has no {name} header: check the webhook's scheme, and that the sender "
            "has a secret"
        )
    return value


def check_signature(
    given: Iterable[str], keys: Sequence[bytes], content: bytes, write: Callable[[bytes], str]
) -> None:
    """Require a signature that is the HMAC-SHA256 of `content`, as `write` spells it."""
    right = [write(hmac.digest(key, content, "sha256")) for key in keys]
    if not any(hmac.compare_digest(one, it) for it in given if it.isascii() for one in right):
        raise Unauthenticated(
            "the signature is wrong: check the secret, and that nothing on the way changes the body"
        )


def check_time(timestamp: str, now: float) -> None:
    if not re.fullmatch(r"[0-9]{1,12}", timestamp) or abs(now - int(timestamp)) > TOLERANCE:
        raise Stale(
            f"the signature's time is not within {TOLERANCE} seconds of the server's: sign each "
            "attempt afresh, and check both clocks"
        )


def signed(prefix: str, body: bytes) -> bytes:
    """Join values from headers, as the bytes that were sent, with the body."""
    return prefix.encode(errors="surrogateescape") + body


def text_of(request: Request) -> str:
    try:
        return request.body.decode("utf-8-sig").strip()
    except UnicodeDecodeError:
        raise InvalidPayload("the body is not text: send JSON or a form, in UTF-8") from None


def form_of(request: Request) -> dict[str, list[str]] | None:
    """Read the body if it is a form. JSON is none, although curl labels it as one."""
    kind, text = request.headers.get("content-type", ""), text_of(request)
    if not kind.lower().startswith("application/x-www-form-urlencoded") or text[:1] in '{["':
        return None
    form: dict[str, list[str]] = {}
    try:
        for name, value in parse_qsl(text, True, errors="strict", max_num_fields=_MOST_FORM_FIELDS):
            form.setdefault(name, []).append(value)
    except ValueError:
        raise InvalidPayload(
            f"the form cannot be read: send at most {_MOST_FORM_FIELDS:,} fields, in UTF-8"
        ) from None
    return form


def json_of(form: Mapping[str, list[str]]) -> str:
    """Write a form as an object. A field that is given several times becomes a list."""
    flat = {name: values if len(values) > 1 else values[0] for name, values in form.items()}
    return encode(flat).decode()


def envelope(text: str, kind: type[T]) -> T:
    """Read a few fields at the top of a JSON object, without building the rest."""
    try:
        return decode(text, type=kind)
    except (ValueError, RecursionError) as error:
        raise InvalidPayload(f"the body is not what this sender sends: {error}") from None


def bad_secret(problem: str) -> InvalidArgument:
    """Build a refusal that does not quote the secret."""
    return InvalidArgument(f"the secret will not do: {problem}")
