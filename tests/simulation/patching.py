"""Replacing the product's names in ways that fail, and never miss, when one is renamed."""

import sys
from contextlib import ExitStack, contextmanager
from unittest.mock import patch


def replace(owner, name, value):
    """Set an attribute that must exist already."""
    getattr(owner, name)
    setattr(owner, name, value)


@contextmanager
def everywhere(module, name, value):
    """Patch a name in its module, and in each module of the product that has imported it."""
    original = getattr(module, name)
    with ExitStack() as stack:
        for other in [it for key, it in sys.modules.items() if key.startswith("retoma")]:
            if vars(other).get(name, stack) is original:
                stack.enter_context(patch.object(other, name, value))
        yield
