"""Reads templates such as `order-{order.id}`, whose gaps are filled from an event's fields."""

from functools import lru_cache
from string import Formatter

from retoma._shared.errors import InvalidArgument
from retoma._shared.names import check_name

_LONGEST = 1000


def parts_of(template: str, what: str) -> tuple[tuple[str, str], ...]:
    """Split a template into pairs of a text and the path after it, which may be empty."""
    check_name(template, what, _LONGEST)
    try:
        return _parts_of(template)
    except ValueError:
        raise InvalidArgument(
            f"{what} is {template!r:.100}: put only dotted field paths in braces, as in "
            "'order-{order.id}', and double a brace that is text"
        ) from None


@lru_cache(maxsize=1024)
def _parts_of(template: str) -> tuple[tuple[str, str], ...]:
    parts = []
    for text, path, spec, conversion in Formatter().parse(template):
        if spec or conversion or (path is not None and not all(path.split("."))):
            raise ValueError(template)
        parts.append((text, path or ""))
    return tuple(parts)
