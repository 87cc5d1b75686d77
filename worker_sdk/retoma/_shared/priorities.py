"""Defines the priorities that runs and steps may have."""

from retoma._shared.errors import InvalidArgument

PRIORITIES = range(1, 6)
DEFAULT_PRIORITY = 3


def check_priority(priority: int) -> int:
    if type(priority) is not int or priority not in PRIORITIES:
        raise InvalidArgument(
            f"the priority is {priority!r:.40}: give a whole number from 1, which goes first, to 5"
        )
    return priority
