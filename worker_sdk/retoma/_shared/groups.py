"""Finds the exceptions inside exception groups."""

from collections.abc import Iterator
from typing import Any

Groups = tuple[BaseExceptionGroup[Any], ...]
Member = tuple[BaseException, Groups]


def members(error: BaseException) -> Iterator[Member]:
    """Yield each exception that is not a group, with the groups around it, outermost first."""
    unseen: list[Member] = [(error, ())]
    while unseen:
        error, around = unseen.pop()
        if isinstance(error, BaseExceptionGroup):
            around = (*around, error)
            unseen += [(member, around) for member in reversed(error.exceptions)]
        else:
            yield error, around


def leaves(error: BaseException) -> list[BaseException]:
    """List the exceptions in a group at any depth. Any other exception is its own only leaf."""
    return [leaf for leaf, _ in members(error)]
