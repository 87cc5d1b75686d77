"""Keeps a run's signals and updates in their order of arrival, however long each takes to check."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Place:
    """Stands for one message in the line for its run."""

    def __init__(self, earlier: "asyncio.Future[None] | None", on_left: Callable[[], None]) -> None:
        self._earlier = earlier
        self._on_left = on_left
        # Resolves once this message and all before it have been handed on.
        self.left: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def reached(self) -> None:
        if self._earlier is not None and not self._earlier.done():
            await asyncio.shield(self._earlier)

    def leave(self, _: object = None) -> None:
        """Let the next message go on. It may be called again."""
        if self._earlier is not None and not self._earlier.done():
            self._earlier.add_done_callback(self.leave)
        elif not self.left.done():
            self.left.set_result(None)
            self._on_left()


class Arrivals:
    """Holds the last place in the line of each run that has messages on their way."""

    def __init__(self) -> None:
        self._last: dict[tuple[str, str], asyncio.Future[None]] = {}

    @contextmanager
    def place(self, namespace: str, run_id: str) -> Iterator[Place]:
        run = namespace, run_id

        def forget() -> None:
            if self._last.get(run) is place.left:
                del self._last[run]

        place = Place(self._last.get(run), forget)
        self._last[run] = place.left
        try:
            yield place
        finally:
            place.leave()
