"""Reads a request's path, query, headers and body as the method's protobuf message."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from aiohttp import web

from retoma._payloads import wire
from retoma._shared.amounts import checked_usd, nanos_of
from retoma._shared.calls import request_id_for
from retoma._shared.durations import seconds
from retoma._shared.errors import InvalidArgument, PayloadTooLarge
from retoma._shared.methods import METHODS
from retoma._shared.names import check_name
from retoma._shared.sizes import LARGE
from retoma.v1.history_pb2 import Payload
from retoma_server.api import executions
from retoma_server.api.checks import check_count, suggestion
from retoma_server.parsing import parsing
from retoma_server.views import json_text
from retoma_server.views.json_fields import (
    enum_names,
    field_kind,
    is_list,
    is_map,
    is_shown,
    json_name,
)
from retoma_server.web.access import API, path_values, printable
from retoma_server.web.rest.routes import Route

BUDGET_HEADER = "Retoma-Budget-Ms"
KEY_HEADER = "Idempotency-Key"

_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")


async def read_request(route: Route, request: web.Request, body: bytes) -> Any:
    # A path may name the workflow of a run, which is no part of the request.
    named = {name: text for name, text in path_values(request).items() if name in route.fields}
    values = {name: _scalar(route.fields[name], text, name) for name, text in named.items()}
    values |= _from_query(route, request)
    if route.body and (text := json_text.decode(body)):
        if route.body == "payload":
            values["payload"] = wire.of_text(text)
        else:
            values |= await parsing(_from_body, text, route)
    # A hook has no `key` field, but callers write `?key=` there as they do for a signal.
    in_query = request.query.get("key", "") if route.method == "Resume" else ""
    if route.takes_key and (key := printable(in_query or request.headers.get(KEY_HEADER, ""))):
        if route.has_own_key:
            if "key" not in values:
                values |= {"key": key, "require_same": True}
        else:
            named.pop("workflow", None)  # a start is the same call under either of its paths
            values["request_id"] = request_id_for(named, key)
    if "trace" in route.fields:
        if _TRACEPARENT.fullmatch(trace := request.headers.get("traceparent", "")):
            values["trace"] = trace
        for name in ("tracestate", "baggage"):
            # Any byte that is not ASCII stays so, and its member is then dropped.
            values[name] = re.sub(r"[^\0-~]", "\x7f", ",".join(request.headers.getall(name, ())))
    if METHODS[route.method].streams_back and (last := request.headers.get("Last-Event-ID")):
        offset, _, execution = printable(last).partition(":")
        values["after"] = _scalar(route.fields["after"], offset, "Last-Event-ID")
        if "execution" in route.fields and (execution or values["after"]):
            values.setdefault("execution", execution or executions.FIRST)
    try:
        return METHODS[route.method].request(**values)
    except ValueError:
        raise InvalidArgument("a field holds half of a surrogate pair: send valid text") from None


async def read_body(request: web.Request) -> bytes:
    """Read the body. Unlike `request.read`, this leaves no copy for as long as the call waits."""
    limit, body = request.client_max_size, bytearray()
    if (request.content_length or 0) <= limit:
        try:
            while len(body) <= limit:
                if not (chunk := await request.content.readany()):
                    return bytes(body)
                body += chunk
        except web.RequestPayloadError:
            raise InvalidArgument("the body cannot be read: check its Content-Encoding") from None
    raise PayloadTooLarge(
        f"the body is over the limit of {limit:,} bytes: store it elsewhere and pass a reference"
    )


def is_small(request: web.Request) -> bool:
    size = request.content_length
    return size is not None and size < LARGE and "Content-Encoding" not in request.headers


async def read_counted(request: web.Request, source: str) -> tuple[bytes, Callable[[], None]]:
    """Read a large body once there is room. It is counted until the returned function is called."""
    intake = request.app[API].intake
    end_read = await intake.begin_read(source)
    try:
        body = await read_body(request)
        return body, intake.hold(source, len(body))
    finally:
        end_read()


def read_budget(request: web.Request) -> float | None:
    if (text := request.headers.get(BUDGET_HEADER)) is None:
        return None
    if not re.fullmatch(r"[0-9]{1,12}", text.strip()):
        raise InvalidArgument(f"{BUDGET_HEADER} is {text!r:.40}: give whole milliseconds")
    return int(text) / 1000


def read_time(text: str, what: str) -> float:
    """Read a time as RFC 3339, which defaults to UTC, or as seconds since the epoch."""
    # 20300131 is a date, rather than a moment of 1970.
    if not re.fullmatch(r"[0-9]{8}", text):
        with suppress(ValueError):
            return float(text)
    try:
        # In a query, a `+` that was not escaped has become a space.
        moment = datetime.fromisoformat(re.sub(r"(?<=:\d\d) (?=\d\d:?\d\d$)", "+", text))
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        raise InvalidArgument(
            f"{what} is {text!r:.60}: give a time such as 2030-01-31T09:00:00Z"
        ) from None


def read_labels(texts: list[str]) -> dict[str, str]:
    for text in texts:
        if "=" not in text:
            raise InvalidArgument(f"the label {text!r:.60} has no value: write NAME=VALUE")
    return dict(text.split("=", 1) for text in texts)


def _from_query(route: Route, request: web.Request) -> dict[str, Any]:
    values: dict[str, Any] = {}
    known = route.in_query
    for name in set(request.query) - {"namespace", *route.in_path}:
        if name not in known and route.body == "payload" and "deadline" not in known:
            continue  # other systems add parameters, but a misspelt deadline must not be lost
        field, texts = _known(name, known, "parameter"), request.query.getall(name)
        if is_map(field):
            values[field.name] = read_labels(texts)
        elif is_list(field):
            values[field.name] = [_scalar(field, it, name) for it in ",".join(texts).split(",")]
        else:
            values[field.name] = _scalar(field, texts[-1], name)
    return values


def _from_body(text: str, route: Route) -> dict[str, Any]:
    if not json_text.check(text, "the body").startswith("{"):
        raise InvalidArgument("the body must be a JSON object")
    values: dict[str, Any] = {}
    for name, raw in json_text.members(text):
        field = _known(name, route.in_body, "field")
        if field_kind(field) != "payload":
            if raw != "null":
                values[name] = _typed(field, raw)
        elif not is_list(field):
            values[name] = wire.of_text(raw)
        elif raw.startswith("["):
            values[name] = list(map(wire.of_text, json_text.elements(raw, check_count)))
        elif raw.startswith("{") and "workflow" in route.in_path:
            values[name] = _by_name(raw)
        elif raw != "null":
            raise InvalidArgument(f"{name} must be a list with a value for each parameter")
    return values


def _by_name(raw: str) -> list[Payload]:
    """Read an object as a workflow's arguments, each marked with the name of its parameter."""
    arguments: list[Payload] = []
    for name, value in json_text.members(raw):
        check_count(len(arguments) + 1)
        arguments.append(argument := wire.of_text(value))
        argument.name = check_name(name, "an argument's name")
    return arguments


def _known(name: str, known: dict[str, Any], what: str) -> Any:
    if name not in known:
        others = f"It takes {', '.join(known)}." if known else "It takes none."
        hint = suggestion(name[:100], known)
        raise InvalidArgument(f"this call has no {what} {name!r:.60}. {others}{hint}")
    return known[name]


def _typed(field: Any, raw: str) -> Any:
    name = field.name
    if is_map(field):
        if raw.startswith("{") and all(it.startswith('"') for _, it in json_text.members(raw)):
            return json.loads(raw)
        raise InvalidArgument(f"{name} must be an object whose values are strings")
    if is_list(field):
        if not raw.startswith("["):
            raise InvalidArgument(f"{name} must be a list, and is {raw:.60}")
        return [_single(field, each) for each in json_text.elements(raw, check_count)]
    return _single(field, raw)


def _single(field: Any, raw: str) -> Any:
    name, kind = field.name, field_kind(field)
    if kind == "message":
        return _nested(field, raw)
    if raw.startswith('"'):
        return _scalar(field, json.loads(raw), name)
    if kind == "text":
        raise InvalidArgument(f"{name} must be a string, and is {raw:.60}")
    if name == "abandon_after" and raw == "-1":
        return -1
    if kind == "duration" and raw[0] in "-0123456789":
        return seconds(float(raw), name)
    return _scalar(field, raw, name)


def _nested(field: Any, raw: str) -> dict[str, Any]:
    known = {json_name(it): it for it in field.message_type.fields if is_shown(it)}
    if not raw.startswith("{"):
        raise InvalidArgument(f"{field.name} must be an object, with any of {', '.join(known)}")
    given = (
        (_known(name, known, f"{field.name} field"), it) for name, it in json_text.members(raw)
    )
    return {inner.name: _typed(inner, it) for inner, it in given if it != "null"}


def _scalar(field: Any, text: str, name: str) -> Any:
    match field_kind(field):
        case "duration":
            return seconds(text, name)
        case "payload":
            return wire.of_text(text)
        case "time":
            return read_time(text, name)
        case "integer":
            if not re.fullmatch(r"[0-9]{1,18}", text):
                raise InvalidArgument(f"{name} is {text!r:.40}: give a whole number from zero up")
            return min(int(text), 2**31 - 1) if field.type == field.TYPE_INT32 else int(text)
        case "number":
            try:
                return float(text)
            except ValueError:
                raise InvalidArgument(f"{name} is {text!r:.40}: give a number") from None
        case "money":
            return nanos_of(checked_usd(text, json_name(field)))
        case "boolean":
            return _chosen(text, {"true": True, "false": False}, name)
        case "enum":
            return _chosen(text, {it: number for number, it in enum_names(field).items()}, name)
    return text


def _chosen(text: str, choices: dict[str, Any], name: str) -> Any:
    if text not in choices:
        raise InvalidArgument(f"{name} is {text!r:.40}: choose from {', '.join(choices)}")
    return choices[text]
