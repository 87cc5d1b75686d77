"""Does the work on a JSON text of very many values in a process of its own.

Parsing holds the interpreter's lock throughout, so a thread would stall the event loop too.
"""

import asyncio
import pickle
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import AnyStr, TypeVar, TypeVarTuple, cast

from retoma._shared.errors import RetomaError

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

# Fewer values than this take less than a tenth of a second.
_DENSE = 400_000
_PROCESSES = ThreadPoolExecutor(2, "retoma-parsing")


def is_dense(text: AnyStr) -> bool:
    """Return whether a text may have so many values that parsing it would hold others up."""
    if len(text) < _DENSE:
        return False
    raw = text.encode(errors="replace") if isinstance(text, str) else text
    if _marks_in(raw) < _DENSE:
        return False
    unescaped = raw.replace(b"\\\\", b"").replace(b'\\"', b"")
    pieces = unescaped.split(b'"', _DENSE)
    # Every second piece is a string, in which marks mean nothing.
    return len(pieces) > _DENSE or _marks_in(b"".join(pieces[::2])) >= _DENSE


def _marks_in(raw: bytes) -> int:
    # Looking for a mark is much quicker than counting it.
    return sum(raw.count(mark) for mark in b",[{" if mark in raw)


async def parsing(work: Callable[[AnyStr, *Ts], T], text: AnyStr, *args: *Ts) -> T:
    """Call a module's function on a text, here or in another process."""
    if not is_dense(text):
        return work(text, *args)
    job = partial(_in_another_process, partial(work, text, *args))
    result = await asyncio.get_running_loop().run_in_executor(_PROCESSES, job)
    if isinstance(result, RetomaError):
        raise result
    return cast(T, result)


def _in_another_process(call: Callable[[], object]) -> object:
    command = [sys.executable, "-P", "-m", __name__]
    done = subprocess.run(command, input=pickle.dumps(call), stdout=subprocess.PIPE, check=True)
    return pickle.loads(done.stdout)


def _serve() -> object:
    try:
        return pickle.load(sys.stdin.buffer)()
    except RetomaError as refusal:
        return refusal


if __name__ == "__main__":
    import gc

    gc.disable()  # it would walk the values again and again as they are made
    pickle.dump(_serve(), sys.stdout.buffer)
