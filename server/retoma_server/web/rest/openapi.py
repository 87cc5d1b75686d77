"""Builds the OpenAPI document from the routes and the protos."""

from importlib.metadata import version
from typing import Any

from retoma._shared.methods import METHODS
from retoma.v1.history_pb2 import Problem
from retoma_server.views.json_fields import (
    enum_names,
    field_kind,
    is_list,
    is_map,
    is_shown,
    is_sparse,
    json_name,
)
from retoma_server.web.rest import ui_stream
from retoma_server.web.rest.reading import BUDGET_HEADER, KEY_HEADER
from retoma_server.web.rest.routes import PREFIX, ROUTES, Route

Schema = dict[str, Any]

_TEXT = {"type": "string"}
_PAYLOAD = {"description": "Any JSON value. Large integers and key order are kept."}
_SCALARS: dict[str, Schema] = {
    "payload": _PAYLOAD,
    "schema": {"type": ["object", "boolean"], "description": "A JSON Schema."},
    "time": {"type": ["string", "null"], "format": "date-time"},
    "duration": {"type": "number"},
    "number": {"type": "number"},
    "money": {"type": "string", "description": 'US dollars, exactly, as in "0.25".'},
    "integer": {"type": "integer"},
    "boolean": {"type": "boolean"},
    "bytes": {"type": "string", "contentEncoding": "base64"},
    "text": _TEXT,
}
_GIVEN_DURATION = {"type": ["number", "string"], "description": 'Seconds, or such as "1h 30m".'}
_ERROR = {
    "type": "object",
    "required": ["error"],
    "properties": {
        "error": {
            "type": "object",
            "required": ["type", "message"],
            "properties": {
                "type": _TEXT,
                "message": _TEXT,
                "problems": {
                    "type": "array",
                    "description": "For an `InvalidPayload`: the parts that do not fit.",
                    "items": {"$ref": "#/components/schemas/Problem"},
                },
            },
        }
    },
}
_NAMESPACE = {
    "name": "Retoma-Namespace",
    "in": "header",
    "description": "By default the token's, else `default`.",
    "schema": _TEXT,
}
_REQUIRED = {"StartBulk": ("action",), "Erase": ("labels",)}
_EVENTS = (
    "Events `chunk` and `reset`, each with a `Chunk` and its offset as the id, "
    "then `end` with a `RunOutcome`, or `refused` with a `Refusal`."
)


def document() -> Schema:
    schemas: dict[str, Schema] = {"Refusal": _ERROR}
    _message(Problem.DESCRIPTOR, schemas)
    paths: dict[str, Schema] = {}
    for route in ROUTES:
        paths.setdefault(PREFIX + route.path, {})[route.verb.lower()] = operation_of(route, schemas)
    paths[PREFIX + ui_stream.PATH] = {"get": _ui_stream_operation()}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Retoma", "version": version("retoma")},
        "security": [{"token": []}, {}],
        "paths": paths,
        "components": {
            "schemas": schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _ui_stream_operation() -> Schema:
    events = {"description": "The message, from its start.", **_content(_TEXT, "text/event-stream")}
    return {
        "operationId": "reply_ui_stream",
        "summary": "Follow a reply in the AI SDK's UI message stream format",
        "parameters": [*map(_in_path, ("id", "key")), _NAMESPACE],
        "responses": {"200": events, "default": _refused()},
    }


def _in_path(name: str) -> Schema:
    return {"name": name, "in": "path", "required": True, "schema": _TEXT}


def _refused() -> Schema:
    return {"description": "Refused.", **_content(_reference("Refusal"))}


def operation_of(route: Route, schemas: dict[str, Schema]) -> Schema:
    """Describe a route, and add the messages that it uses to `schemas`."""
    method = METHODS[route.method]
    reply = _content(_message(method.response.DESCRIPTOR, schemas))
    responses = {"200": {"description": "Done.", **reply}}
    if method.streams_back:
        responses["200"] = {"description": _EVENTS, **_content(_TEXT, "text/event-stream")}
    elif method.response.DESCRIPTOR.name == "StartResponse":
        responses["200"]["description"] = "The same run existed already."
        responses["201"] = {"description": "Created.", **reply}
    responses["default"] = _refused()
    operation: Schema = {
        "operationId": method.snake_name,
        "summary": route.summary,
        "parameters": _parameters(route, schemas),
        "responses": responses,
    }
    if route.body == "payload":
        operation["requestBody"] = {"description": "`true` if empty.", **_content(_PAYLOAD)}
    elif route.body:
        given = {
            name: _GIVEN_DURATION if field_kind(field) == "duration" else _field(field, schemas)
            for name, field in route.in_body.items()
        }
        required = [
            name for name in given if name in _REQUIRED.get(route.method, ("workflow", "cron"))
        ]
        body = {"type": "object", "properties": given, "additionalProperties": False}
        operation["requestBody"] = {
            "required": bool(required),
            **_content({**body, "required": required}),
        }
    return operation


def _parameters(route: Route, schemas: dict[str, Schema]) -> list[Schema]:
    def header(name: str, description: str) -> Schema:
        return {"name": name, "in": "header", "description": description, "schema": _TEXT}

    pairs = {"type": "array", "items": {"type": "string", "description": "NAME=VALUE"}}
    found: list[Schema] = [_in_path(name) for name in route.in_path]
    found += [
        {"name": name, "in": "query", "schema": pairs if is_map(field) else _field(field, schemas)}
        for name, field in route.in_query.items()
    ]
    found.append(_NAMESPACE)
    if METHODS[route.method].streams_back:
        found.append(header("Last-Event-ID", "Resumes after the event that had this id."))
    else:
        found.append(header(BUDGET_HEADER, "Bounds the call, and the run that `execute` starts."))
    if route.takes_key:
        found.append(header(KEY_HEADER, "A repeat with the same key gets the first reply."))
    return found


def _message(message: Any, schemas: dict[str, Schema]) -> Schema:
    if message.name not in schemas:
        # Entered before its fields are, since a failure's cause is a failure.
        schema = schemas[message.name] = {"type": "object"}
        fields = list(filter(is_shown, message.fields))
        schema["properties"] = {json_name(field): _field(field, schemas) for field in fields}
        if not is_sparse(message):
            schema["required"] = [json_name(field) for field in fields if not field.has_presence]
    return _reference(message.name)


def _field(field: Any, schemas: dict[str, Schema]) -> Schema:
    if is_map(field):
        return {"type": "object", "additionalProperties": _TEXT}
    match kind := field_kind(field):
        case "message":
            one = _message(field.message_type, schemas)
        case "enum":
            one = {"type": "string", "enum": list(enum_names(field).values())}
        case _:
            one = _SCALARS[kind]
    return {"type": "array", "items": one} if is_list(field) else one


def _reference(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def _content(schema: Schema, media_type: str = "application/json") -> Schema:
    return {"content": {media_type: {"schema": schema}}}
