"""Print the flags and the routes of whichever Retoma is imported, as a JSON list of lines."""

import json

from retoma_server.cli.app import build_app
from retoma_server.web.rest import openapi


def flags(app, words=()):
    """Yield a line for each command, and for each of its flags and positions with its default."""
    for name in app:
        if name.startswith("-"):
            continue
        command, path = app[name], " ".join((*words, name))
        yield path
        yield from flags(command, (*words, name))
        if command.default_command is None:
            continue
        for argument in command.assemble_argument_collection(parse_docstring=False):
            if argument.name == "*":  # a group of flags, which are listed one by one
                continue
            default = "required" if argument.required else argument.field_info.default
            for flag in argument.names:
                yield f"{path} {flag} = {default}"
            if argument.index is not None:
                yield f"{path} position {argument.index} = {argument.name}"


def routes(document):
    """Yield a line for each route and parameter, and for each field of a request or a reply."""
    for path, operations in document["paths"].items():
        for verb, operation in operations.items():
            yield f"{verb} {path}"
            for parameter in operation.get("parameters", ()):
                yield f"{verb} {path} {parameter['in']} {parameter['name']}"
            for content in operation.get("requestBody", {}).get("content", {}).values():
                yield from fields(f"{verb} {path} body", content["schema"])
    for name, schema in document["components"]["schemas"].items():
        yield from fields(name, schema)


def fields(owner, schema):
    for name, field in schema.get("properties", {}).items():
        yield f"{owner}.{name}: {field.get('type')}"


if __name__ == "__main__":
    print(json.dumps([*flags(build_app()), *routes(openapi.document())]))
