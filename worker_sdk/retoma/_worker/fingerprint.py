"""Tells one version of a worker's code from another, where no build names it."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path
from typing import Any


def fingerprint(functions: Iterable[Callable[..., Any]]) -> str:
    """Hash the files that define these functions. One that has no file adds nothing."""
    digest = blake2b(digest_size=8)
    codes = [getattr(inspect.unwrap(function), "__code__", None) for function in functions]
    for path in sorted({code.co_filename for code in codes if code is not None}):
        with suppress(OSError):
            digest.update(Path(path).read_bytes())
    return digest.hexdigest()
