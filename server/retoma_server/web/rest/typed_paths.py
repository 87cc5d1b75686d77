"""Adds typed paths for a namespace's workflows, signals and updates to the OpenAPI document."""

from collections.abc import Iterator
from urllib.parse import quote

from retoma._shared.methods import METHODS
from retoma.v1.worker_service_pb2 import Definition
from retoma_server.api.definitions import Registered
from retoma_server.web.rest import openapi
from retoma_server.web.rest.components import Components, Schema, unused_name
from retoma_server.web.rest.routes import PREFIX, ROUTES, Route
from retoma_server.web.rest.workflow_routes import WORKFLOW_ROUTES

_PLAIN = {route.method: route for route in ROUTES}
_JSON = "application/json"


def typed_document(registered: Registered) -> Schema:
    """Return the OpenAPI document, with paths for all that is registered."""
    document = openapi.document()
    paths = _TypedPaths(document)
    for workflow in registered.workflows:
        paths.add_workflow(workflow)
    declared = {name for workflow in registered.workflows for name in workflow.signals}
    for name, schema in registered.signals.items():
        paths.add_signal(name, schema, is_declared=name in declared)
    return document


class _TypedPaths:
    """Copies routes into a document, with names in their paths and types in their bodies."""

    def __init__(self, document: Schema) -> None:
        self._paths = document["paths"]
        self._schemas = document["components"]["schemas"]
        self._components = Components(self._schemas)
        self._ids: set[str] = set()

    def add_workflow(self, workflow: Definition) -> None:
        def typed(schema: str) -> Schema:
            return self._components.add(workflow.name, schema)

        def add(method: str, **named: str) -> Schema:
            return self._add(WORKFLOW_ROUTES[method], workflow=workflow.name, **named)

        arguments = _arguments(workflow, [typed(it.schema) for it in workflow.parameters])
        result = typed(workflow.result)
        signals = {name: typed(it) for name, it in sorted(workflow.signals.items())}
        updates = {name: typed(workflow.updates[name].payload) for name in sorted(workflow.updates)}
        start, execute = add("Start"), add("Execute")
        for operation in (start, execute):
            is_needed = any(it.required for it in workflow.parameters)
            _type_start(operation, arguments, is_needed, {"signal": signals, "update": updates})
        for operation in (execute, add("Result")):
            self._type_response(operation, [{"result": result}])
        for name, payload in signals.items():
            _type_payload(add("Signal", name=name), payload)
        replies = []
        for name, payload in updates.items():
            reply = {"name": _only(name), "result": typed(workflow.updates[name].result)}
            replies.append(reply)
            for operation in (add("Update", name=name), add("StartUpdate", name=name)):
                _type_payload(operation, payload)
                self._type_response(operation, [reply])
        if replies:
            self._type_response(add("ReplyResult"), replies)

    def add_signal(self, name: str, schema: str, *, is_declared: bool) -> None:
        """Type the event of a signal's name, and the signal itself if no workflow lists it."""
        payload = self._components.add(name, schema)
        for method in ("Publish",) if is_declared else ("Publish", "Signal"):
            _type_payload(self._add(_PLAIN[method], name=name), payload)

    def _add(self, route: Route, **named: str) -> Schema:
        operation = openapi.operation_of(route, self._schemas)
        operation["parameters"] = [
            it for it in operation["parameters"] if it["in"] != "path" or it["name"] not in named
        ]
        wanted = ".".join([METHODS[route.method].snake_name, *named.values()])
        operation["operationId"] = unused_name(wanted, self._ids)
        self._ids.add(operation["operationId"])
        if all(map(_fits_a_path, named.values())):
            values = {name: f"{{{name}}}" for name in route.in_path}
            values |= {name: quote(value, safe="") for name, value in named.items()}
            self._paths[PREFIX + route.path.format(**values)] = {route.verb.lower(): operation}
        return operation

    def _type_response(self, operation: Schema, choices: list[Schema]) -> None:
        """Make the response one of several, each of which gives some fields other types."""
        content = operation["responses"]["200"]["content"][_JSON]
        plain = self._schemas[content["schema"]["$ref"].rpartition("/")[2]]
        content["schema"] = _any_of([_with_fields(plain, fields) for fields in choices])


def _fits_a_path(name: str) -> bool:
    """Clients rewrite dots, and openapi-typescript fails on a whole document for one `%25`."""
    return name not in (".", "..") and "%" not in name


def _type_payload(operation: Schema, payload: Schema) -> None:
    body = operation["requestBody"]
    body["content"][_JSON]["schema"] = payload
    if payload and payload.get("type") != "boolean":
        del body["description"]  # which says that an empty body is `true`
        body["required"] = True


def _type_start(
    operation: Schema, arguments: Schema, is_needed: bool, messages: dict[str, dict[str, Schema]]
) -> None:
    """Type the arguments of a start, and the signal or update that may go with it."""
    body = operation["requestBody"]
    content = body["content"][_JSON]
    # A workflow that lists no signals, or no updates, takes any.
    none = {kind: _only("") for kind, payloads in messages.items() if payloads}
    plain = _with_fields(content["schema"], {"args": arguments, **none}, *["args"] * is_needed)

    def with_message() -> Iterator[Schema]:
        for kind, payloads in messages.items():
            for name, payload in payloads.items():
                required = [kind, "key"] if kind == "update" else [kind]
                if payload and payload.get("type") != "boolean":
                    required.append(f"{kind}_payload")
                fields = {kind: _only(name), f"{kind}_payload": payload}
                yield _with_fields(plain, fields, *required)

    content["schema"], body["required"] = _any_of([plain, *with_message()]), is_needed


def _arguments(workflow: Definition, types: list[Schema]) -> Schema:
    """Describe the arguments by name, since openapi-fetch checks no tuple's order or length."""
    names = [parameter.name for parameter in workflow.parameters]
    required = [parameter.name for parameter in workflow.parameters if parameter.required]
    if workflow.variadic:  # further arguments have no names
        items = _any_of(types or [{}])
        described = f"In order: {', '.join(names)}..."
        return {
            "type": "array",
            "items": items,
            "minItems": len(required),
            "description": described,
        }
    by_name = {"properties": dict(zip(names, types, strict=True)), "required": required}
    return {"type": "object", **by_name, "additionalProperties": False}


def _with_fields(plain: Schema, fields: Schema, *required: str) -> Schema:
    return {
        **plain,
        "properties": plain["properties"] | fields,
        "required": [*plain.get("required", ()), *required],
    }


def _only(text: str) -> Schema:
    return {"type": "string", "enum": [text]}


def _any_of(choices: list[Schema]) -> Schema:
    return choices[0] if len(choices) == 1 else {"anyOf": choices}
