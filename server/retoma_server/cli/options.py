"""Defines the flags that several commands share."""

from collections.abc import Iterable
from typing import Annotated

from cyclopts import Parameter

from retoma._shared.errors import InvalidArgument

Json = Annotated[bool, Parameter(negative=(), help="Print JSON.", show_default=False)]
Value = Annotated[
    str,
    Parameter(name="JSON", help="JSON, @FILE, or - for standard input.", allow_leading_hyphen=True),
]


def labels_of(pairs: Iterable[str] | None) -> dict[str, str]:
    labels: dict[str, str] = {}
    for pair in pairs or ():
        name, equals, value = pair.partition("=")
        if not (name and equals):
            raise InvalidArgument(f"--label is {pair!r}: write NAME=VALUE")
        if labels.setdefault(name, value) != value:
            raise InvalidArgument(f"--label gives {name!r} two values: a label has one")
    return labels
