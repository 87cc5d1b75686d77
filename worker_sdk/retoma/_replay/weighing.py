"""Estimates the memory that a run's code takes while it waits."""

import gc
import sys
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from google.protobuf.message import Message

from retoma._replay.instance import Instance

_MOST_OBJECTS = 200_000
# These lead to what all runs share.
_SHARED = (type, ModuleType, CodeType, FrameType)
_SHARED_PACKAGES = ("retoma", "pydantic_core", "logging", "uvloop")


def weigh(instance: Instance) -> int | None:
    """Add up what the code's coroutines can reach. Returns None if that is too many objects."""
    tasks = [task.get_coro() for task in instance.loop.tasks()]
    parts = vars(instance.mailbox), vars(instance.commands.inputs), instance.queries
    todo: list[Any] = [instance.start, *tasks, *parts]
    seen, size = {id(each) for each in todo}, 0
    while todo:
        if len(seen) > _MOST_OBJECTS:
            return None
        value = todo.pop()
        if isinstance(value, Message):
            size += value.ByteSize()
        elif isinstance(value, str | bytes):
            size += len(value)
        elif isinstance(value, tuple) or not _is_shared(value):
            size += sys.getsizeof(value, 0)
            inner = (
                value.__closure__ or () if type(value) is FunctionType else gc.get_referents(value)
            )
            fresh = [each for each in inner if id(each) not in seen]
            seen.update(map(id, fresh))
            todo += fresh
    return size


def _is_shared(value: object) -> bool:
    package = str(type(value).__module__).partition(".")[0]
    return isinstance(value, _SHARED) or (
        package in _SHARED_PACKAGES and not isinstance(value, list)
    )
