"""Checks ids, tokens and the names of workflows, queues, signals and namespaces."""

import re
from collections.abc import Mapping

from retoma._shared.errors import InvalidArgument

LONGEST_NAME = 512

_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_NAMESPACE = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")


def check_name(value: str, what: str, longest: int = LONGEST_NAME) -> str:
    if not isinstance(value, str):
        raise InvalidArgument(f"{what} must be text, and is {type(value).__name__}")
    if not value:
        raise InvalidArgument(f"{what} is empty")
    if not value.isprintable() and (found := _UNPRINTABLE.search(value)):
        raise InvalidArgument(f"{what} holds the unprintable character {found[0]!r}: remove it")
    if len(value) * 4 > longest and (size := len(value.encode())) > longest:
        raise InvalidArgument(f"{what} is {size:,} bytes long, and the limit is {longest:,}")
    return value


def check_namespace(value: str) -> str:
    if not _NAMESPACE.fullmatch(value):
        raise InvalidArgument(
            f"{value!r:.80} cannot be a namespace: use up to 63 letters, digits, '.', '_' and '-'"
        )
    return value


def checked_labels(labels: Mapping[str, str] | None) -> dict[str, str]:
    if not isinstance(labels, Mapping | None):
        raise InvalidArgument(f"labels is {labels!r:.60}: give a mapping of names to text")
    for name, value in (labels or {}).items():
        check_name(name, "a label's name")
        if value != "":
            check_name(value, f"label {name!r}")
    return dict(labels or {})
