"""Builds a gRPC handler for every method, from the protos' own descriptions."""

import asyncio
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import grpc

from retoma._payloads.failures import ERROR_TRAILER
from retoma._shared.methods import METHODS, NAMESPACE_HEADER, Method
from retoma._shared.yielding import after_the_work
from retoma_server.api.authentication import WAITING_METHODS
from retoma_server.api.caller import Caller
from retoma_server.api.channels import Channel, as_refusal
from retoma_server.api.router import Api
from retoma_server.api.statuses import grpc_code

Context = grpc.aio.ServicerContext[Any, Any]

# Longer details would overflow the trailers that most clients accept.
_LONGEST_DETAILS = 1500
# What a call without a deadline reports as its time left is far beyond this.
_NO_DEADLINE = 1e9


def handlers(api: Api) -> list[grpc.GenericRpcHandler]:
    services: dict[str, dict[str, Any]] = {}
    for method in METHODS.values():
        make: Any
        serve: Any
        if method.streams_in:
            make, serve = grpc.stream_stream_rpc_method_handler, _duplex
        elif method.streams_back:
            make, serve = grpc.unary_stream_rpc_method_handler, _stream
        else:
            make, serve = grpc.unary_unary_rpc_method_handler, _unary
        services.setdefault(method.service, {})[method.name] = make(
            partial(serve, api, method),
            request_deserializer=method.request.FromString,
            response_serializer=method.response.SerializeToString,
        )
    return [grpc.method_handlers_generic_handler(*service) for service in services.items()]


async def _unary(api: Api, method: Method, request: Any, context: Context) -> Any:
    try:
        caller = await _identify(api, context)
        if (timeout := context.time_remaining()) is not None and timeout < _NO_DEADLINE:
            caller = replace(caller, timeout=timeout, rounded=True)
        if not (api.authenticates and method.name in WAITING_METHODS):
            return await api.call(method.name, caller, request)
        async with caller.while_valid():
            return await api.call(method.name, caller, request)
    except Exception as error:
        await _refuse(context, error)


async def _stream(api: Api, method: Method, request: Any, context: Context) -> Any:
    try:
        caller = await _identify(api, context)
        responses = api.call(method.name, caller, request)
        async with caller.while_valid(), aclosing(responses):
            async for response in responses:
                await _write(context, response)
    except Exception as error:
        await _refuse(context, error)


async def _duplex(api: Api, method: Method, _: Any, context: Context) -> Any:
    try:
        caller = await _identify(api, context)
        channel = api.open(method.name, caller)
        writer = asyncio.create_task(_write_all(channel, context))
        try:
            credentials = _credentials(context)
            async with caller.while_valid():
                while (message := await context.read()) is not grpc.aio.EOF:
                    # Each message is a new call, and is refused as promptly as any other.
                    channel.take(await api.identify(*credentials), message)
                    await after_the_work(api.backlog)
        finally:
            writer.cancel()
            channel.close()
    except Exception as error:
        await _refuse(context, error)


async def _write_all(channel: Channel[Any], context: Context) -> None:
    while True:
        await _write(context, await channel.next())


async def _write(context: Context, message: Any) -> None:
    try:
        await context.write(message)
    except Exception:
        raise asyncio.CancelledError from None  # the caller has gone


def _credentials(context: Context) -> tuple[str, str]:
    metadata = {key: str(value) for key, value in context.invocation_metadata() or ()}
    scheme, _, token = metadata.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else "", metadata.get(NAMESPACE_HEADER, "")


async def _identify(api: Api, context: Context) -> Caller:
    return await api.identify(*_credentials(context))


async def _refuse(context: Context, error: Exception) -> NoReturn:
    refusal = as_refusal(error)
    trailers = ((ERROR_TRAILER, type(refusal).__name__),)
    await context.abort(grpc_code(refusal), str(refusal)[:_LONGEST_DETAILS], trailers)
