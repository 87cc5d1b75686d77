"""Runs a page's blocks, given as a JSON list on standard input, as one module."""

import asyncio
import inspect
import json
import sys
from types import ModuleType


def run(page, blocks):
    module = sys.modules["page"] = ModuleType("page")
    called = set()
    for code in blocks:
        exec(compile(code, page, "exec"), vars(module))
        for name, value in list(vars(module).items()):
            is_entry = (name == "main" or name.startswith("test_")) and inspect.isfunction(value)
            if is_entry and value not in called and not inspect.signature(value).parameters:
                called.add(value)
                if inspect.iscoroutine(outcome := value()):
                    asyncio.run(outcome)


if __name__ == "__main__":
    run(sys.argv[1], json.load(sys.stdin))
