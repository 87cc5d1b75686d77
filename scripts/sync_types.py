"""Write the types of SyncClient and its handles from the async ones, or `--check` them."""

import ast
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

from retoma import Bulk, Client, Reply, Run, Schedule
from retoma._client.blocking import public_methods

TARGET = Path(__file__).resolve().parents[1] / "worker_sdk/retoma/_client/sync.pyi"

TEMPLATE = '''\
# Generated from Client and its handles by scripts/sync_types.py: run `make proto`.

from collections.abc import Generator, Iterable, Iterator
from typing import Generic, Self
from retoma._client.run import R
{imports}

class SyncRun(Generic[R]):
    """A `Run` whose methods block. Made by a `SyncClient`."""
    id: str
    created: bool
{run}

class SyncReply(Generic[R]):
    """A `Reply` whose methods block. Made by a `SyncRun`."""
    key: str
{reply}

class SyncSchedule(Generic[R]):
    """A `Schedule` whose methods block. Made by a `SyncClient`."""
    id: str
{schedule}

class SyncBulk:
    """A `Bulk` whose methods block. Made by a `SyncClient`."""
    id: str
{bulk}

class SyncClient:
    """A `Client` whose methods block, for Django, Flask and scripts. Threads may share one."""
{client}
    def __enter__(self) -> Self: ...
    def __exit__(self, *_: object) -> None: ...
'''
GIVEN = {"Generator", "Generic", "Iterable", "Iterator", "R", "Self"}


def origins(module: ast.Module, name: str) -> dict[str, str]:
    """For each global name of a module, the statement that imports it."""
    found = {each: f"from {name} import {each}" for each in vars(importlib.import_module(name))}
    for node in ast.walk(module):
        if isinstance(node, ast.Import | ast.ImportFrom):
            source = f"from {node.module} " if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                found[alias.asname or alias.name] = f"{source}import {ast.unparse(alias)}"
    return found


def blocking(definition: ast.FunctionDef | ast.AsyncFunctionDef, doc: str | None) -> str:
    returns = ast.unparse(definition.returns).strip("'")
    returns = re.sub(r"\bAsync(Iter\w+|Generator)\b", r"\1", returns)
    returns = re.sub(r"\b(Run|Reply|Schedule|Bulk)\b", r"Sync\1", returns)
    decorators = "".join(f"    @{ast.unparse(each)}\n" for each in definition.decorator_list)
    body = f'\n        """{doc}"""' if doc else " ..."
    return (
        f"{decorators}    def {definition.name}({ast.unparse(definition.args)}) -> {returns}:{body}"
    )


def methods(functions: list, imports: dict[str, str]) -> str:
    written = []
    for function in functions:
        module = ast.parse(inspect.getsource(inspect.getmodule(function)))
        owner, name = function.__qualname__.split(".")
        (cls,) = (n for n in module.body if isinstance(n, ast.ClassDef) and n.name == owner)
        definitions = [node for node in cls.body if getattr(node, "name", "") == name]
        doc = ast.get_docstring(definitions[-1], clean=False)
        known = origins(module, function.__module__)
        for definition in definitions[:-1] or definitions:  # the overloads, if there are any
            written.append(text := blocking(definition, doc))
            for node in ast.walk(ast.parse(f"class _:\n{text}")):
                if isinstance(node, ast.Name) and node.id in known and node.id not in GIVEN:
                    imports.setdefault(node.id, known[node.id])
    return "\n".join(written)


def ruff(text: str, *arguments: str) -> str:
    command = [sys.executable, "-m", "ruff", *arguments, "--quiet", "--stdin-filename", TARGET]
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout


def main() -> None:
    imports: dict[str, str] = {}
    handles = {
        handle.__name__.lower(): methods([*public_methods(handle).values()], imports)
        for handle in (Run, Reply, Schedule, Bulk)
    }
    client = methods([Client.__init__, *public_methods(Client).values()], imports)
    text = TEMPLATE.format(imports="\n".join(imports.values()), client=client, **handles)
    text = ruff(ruff(text, "check", "--select", "I,F401,UP", "--fix-only"), "format")
    if "--check" not in sys.argv:
        TARGET.write_text(text)
    elif TARGET.read_text() != text:
        sys.exit(f"{TARGET.name} is out of date: run `make proto`")


if __name__ == "__main__":
    main()
