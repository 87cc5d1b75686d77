"""Keeps Pydantic AI's own context variables out of steps, which inherit the application's.

They hold its locks, deadlines and executor, which work only on the workflow's loop.
"""

import sys
from contextvars import ContextVar
from functools import lru_cache

from retoma._authoring.integration import WORKFLOW_ONLY


def keep_out_of_steps(capability: object) -> None:
    """Mark the variables of a capability, and those of Pydantic AI's modules, as workflow-only."""
    _mark(capability)
    _mark_modules(len(sys.modules))


@lru_cache(maxsize=1)
def _mark_modules(_count: int) -> None:
    for name, module in list(sys.modules.items()):
        if name.startswith(("pydantic_ai.", "pydantic_graph.")) and module is not None:
            _mark(module)


def _mark(owner: object) -> None:
    WORKFLOW_ONLY.update(each for each in list(vars(owner).values()) if type(each) is ContextVar)
