"""Checks one address of a server, with the kinds of call that a proxy is likely to break."""

import asyncio
import os
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import closing

from retoma._client.client import tls_setting
from retoma._client.transport import Transport
from retoma._shared import errors
from retoma._shared.durations import describe
from retoma.v1.diagnostics_pb2 import ProbeRequest, ProbeResponse
from retoma.v1.run_service_pb2 import Call, Calls
from retoma_server.cli.connecting import Connect
from retoma_server.cli.doctor.findings import Finding, compare_clocks, from_refusal
from retoma_server.cli.doctor.reaching import check_reach, speaks_http_1

_PATIENCE = 10.0
_LARGE_PATIENCE = 60.0
_LARGEST_PADDING = 16 * 1024 * 1024
_HOST_AND_PORT = re.compile(r"(?:[a-z][a-z0-9-]*:(?=.*:))?(?:\[(.+)\]|([^:]+))(?::([0-9]+))?")
_TIMEOUTS = "grpc_read_timeout in nginx; timeout client and timeout server in HAProxy"


async def check_server(connect: Connect, hold: float) -> tuple[list[Finding], bool]:
    """Check the one address in `connect`. Also returns whether calls to it are answered."""
    try:
        if "@" in connect.address:
            raise errors.InvalidArgument("the address has an @ in it: write only HOST:PORT")
        async with connect.client() as client:
            transport = client._connection.transport
            found, answer = await _greet(connect, transport)
            if answer is None:
                return found, all(it.status != "fault" for it in found)
            found += await _clocks(transport)
    except errors.RetomaError as error:
        return [from_refusal("settings", error)], False
    size = min(answer.payload_bytes, _LARGEST_PADDING)
    found += await asyncio.gather(
        _on_own_connection(connect, lambda it: _long_poll(it, hold)),
        _on_own_connection(connect, lambda it: _stream(it, hold)),
        _on_own_connection(connect, lambda it: _large_message(it, size)),
    )
    return found, True


async def _greet(
    connect: Connect, transport: Transport
) -> tuple[list[Finding], ProbeResponse | None]:
    parts = _HOST_AND_PORT.fullmatch(connect.address)
    assert parts is not None  # the client has accepted it
    host, port, tls = parts[1] or parts[2], int(parts[3] or 7466), tls_setting(connect.tls or "")
    found = await check_reach(host, port, tls)
    try:
        answer = await transport.call("Probe", ProbeRequest(), _PATIENCE)
    except (errors.Unauthenticated, errors.PermissionDenied) as error:
        return [*_reached(found), from_refusal("token", error)], None
    except errors.RetomaError as error:
        if found[-1].status != "fault":
            found.append(_unanswered(error, not tls and await speaks_http_1(host, port)))
        return found, None
    found = [*_reached(found), _health(answer)]
    if answer.role:
        detail = f"the role {answer.role}, in namespace {answer.namespace!r}"
        return [*found, Finding("token", "ok", detail)], answer
    if connect.token:
        detail = "a token is given, but the server checks none"
        return [*found, Finding("token", "warning", detail, "start it with --auth")], answer
    return [*found, Finding("token", "ok", "the server asks for none")], answer


def _reached(found: list[Finding]) -> list[Finding]:
    """Excuse a step that failed although gRPC got through, as it may by an HTTP proxy."""
    detail = "gRPC got through, but not by the direct way"
    return [Finding(it.check, "skipped", detail) if it.status == "fault" else it for it in found]


def _unanswered(error: errors.RetomaError, is_http_1: bool) -> Finding:
    if "UNIMPLEMENTED" in str(error) and "Method not found" in str(error):
        detail = "it has no Probe call, so it is older than this release, and the path is untested"
        return Finding("server", "warning", detail, "upgrade the server")
    if is_http_1:
        detail = "this port speaks HTTP/1, and passes no gRPC"
        remedy = "use the gRPC port, by default 7466, or have the proxy pass HTTP/2 to it"
        return Finding("server", "fault", detail, remedy)
    remedy = (
        "check that this is Retoma's gRPC port, and that any proxy has a ready server behind it"
    )
    return Finding("server", "fault", _cause(error), remedy)


def _health(answer: ProbeResponse) -> Finding:
    if answer.problem:
        remedy = "see its log, and run `retoma doctor --database-url URL` on its host"
        return Finding("server", "fault", f"it is not ready: {answer.problem}", remedy)
    others = f"{answer.peers} other server{'s' * (answer.peers != 1)}"
    detail = f"Retoma {answer.version}, with {others} on its database"
    if answer.peers and not answer.listening:
        remedy = "give it a direct --listen-url, and leave out --no-listen"
        return Finding("server", "warning", f"{detail}, whose work it must poll for", remedy)
    return Finding("server", "ok", detail)


async def _clocks(transport: Transport) -> list[Finding]:
    asked_at = time.time()
    answer = await transport.call("Probe", ProbeRequest(), _PATIENCE)
    there = answer.host_time
    return [
        compare_clocks("clock", "this host's clock", asked_at, time.time(), answer.now),
        compare_clocks("server's clock", "the server's clock", there, there, answer.now),
    ]


async def _on_own_connection(
    connect: Connect, check: Callable[[Transport], Awaitable[Finding]]
) -> Finding:
    """Keep one check's traffic from hiding another's silence, or its failure from cutting it."""
    async with connect.client() as client:
        return await check(client._connection.transport)


async def _long_poll(transport: Transport, hold: float) -> Finding:
    began = time.monotonic()
    try:
        await transport.call("Probe", ProbeRequest(hold=hold), hold + _PATIENCE)
    except errors.RetomaError as error:
        return _not_held("long poll", error, began, hold)
    return Finding("long poll", "ok", f"a call that was silent for {describe(hold)} was answered")


async def _stream(transport: Transport, hold: float) -> Finding:
    """Have two calls answered on a stream that stays open, the second after a silence."""
    began, answered = time.monotonic(), 0
    try:
        with closing(transport.duplex("Session")) as stream:
            for silence in (0, hold):
                request = ProbeRequest(hold=silence).SerializeToString()
                call = Call(id=answered + 1, method="Probe", request=request)
                async with asyncio.timeout(silence + _PATIENCE):
                    await stream.write(Calls(calls=[call]))
                    while not (await stream.read()).replies:
                        pass
                answered += 1
    except (errors.RetomaError, TimeoutError) as error:
        if answered:
            return _not_held("stream", error, began, hold)
        detail = f"no answer came while the request was still open ({_cause(error)})"
        remedy = "have the proxy pass HTTP/2 both ways without buffering, as grpc_pass does"
        return Finding("stream", "fault", detail, remedy)
    return Finding("stream", "ok", f"messages pass both ways, also after {describe(hold)}")


async def _large_message(transport: Transport, size: int) -> Finding:
    padding, shown = os.urandom(size), f"{size / 2**20:.3g} MiB"
    try:
        answer = await transport.call("Probe", ProbeRequest(padding=padding), _LARGE_PATIENCE)
        problem = "" if answer.padding == padding else "it came back changed"
    except errors.RetomaError as error:
        problem = _cause(error)
    if problem:
        return Finding(
            "large message",
            "fault",
            f"{shown}, which the server allows, did not pass ({problem})",
            "lift the proxy's limit on requests: client_max_body_size 0 in nginx",
        )
    return Finding("large message", "ok", f"{shown} went there and back")


def _cause(error: Exception) -> str:
    """Return an error without the advice that a client gives for a server that is not there."""
    return str(error).partition(": start one with")[0] or "no answer"


def _not_held(check: str, error: Exception, began: float, hold: float) -> Finding:
    """Judge a silent call that failed. The SDK repeats one that is cut, but waits on a lost one."""
    remedy = f"raise the proxy's timeouts well above {describe(hold)}: {_TIMEOUTS}"
    if (waited := time.monotonic() - began) >= hold + _PATIENCE * 0.9:
        return Finding(check, "fault", "after its silence, no answer came and no error", remedy)
    detail = (
        f"it was cut after {describe(round(waited, 1))} ({_cause(error)}), which cancels the "
        "`Execute` of a caller without the SDK"
    )
    return Finding(check, "warning", detail, remedy)
