"""Defines the base of a workflow's loop, which refuses the parts of asyncio that cannot replay."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from retoma._replay.loop.failing import Responses

if TYPE_CHECKING:  # which cannot see the methods that are filled in below
    _EventLoop = asyncio.BaseEventLoop
else:
    _EventLoop = asyncio.AbstractEventLoop

_METHODS_BY_OFFENCE = {
    "use threads": "run_in_executor set_default_executor shutdown_default_executor",
    "use the network": """
        getaddrinfo getnameinfo create_connection create_server create_unix_connection
        create_unix_server create_datagram_endpoint connect_accepted_socket start_tls sendfile
        sock_accept sock_connect sock_recv sock_recv_into sock_recvfrom sock_recvfrom_into
        sock_sendall sock_sendfile sock_sendto
    """,
    "use files or pipes": """
        add_reader add_writer remove_reader remove_writer connect_read_pipe connect_write_pipe
    """,
    "start a process": "subprocess_exec subprocess_shell",
    "handle the process's signals": "add_signal_handler remove_signal_handler",
    "control the event loop": """
        run_forever run_until_complete stop close shutdown_asyncgens set_task_factory
        set_exception_handler
    """,
}


class WorkflowFault(BaseException):
    """The run cannot go on with this code, and must be blocked."""

    def __init__(self, message: str, stack: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.stack = stack
        # The message without what may quote a payload.
        self.for_log = message

    def __str__(self) -> str:
        return f"{self.message}\n{self.stack}".rstrip()


class LoopWithoutIO(_EventLoop):
    """Refuses every method that would reach outside the run."""

    def refuse(self, message: str) -> NoReturn:
        """Block the run because of what the calling code tried."""
        raise NotImplementedError

    def refuse_io(self, offence: str, method: str) -> NoReturn:
        self.refuse(
            f"Workflow code cannot {offence} (it called the event loop's {method}), "
            "because that cannot be replayed. Move that into an activity."
        )

    def refuse_threads(self, function: str) -> NoReturn:
        self.refuse(
            f"Workflow code cannot use threads (it called {function}), because that cannot be "
            "replayed. Move that into an activity."
        )


class RepeatableLoop(LoopWithoutIO):
    """Declares what the patches of asyncio and anyio need of a workflow's loop."""

    responses: Responses
    _ready: deque[Any]
    _future_numbers: Iterator[int]

    @property
    def semantics(self) -> int:
        """Return the version of the replay rules that the run follows."""
        raise NotImplementedError

    @property
    def steps(self) -> int:
        """Return how many steps the run has issued."""
        raise NotImplementedError


def _refusal(offence: str, method: str) -> Callable[..., NoReturn]:
    def refuse(self: LoopWithoutIO, *args: object, **kwargs: object) -> NoReturn:
        self.refuse_io(offence, method)

    return refuse


for _offence, _methods in _METHODS_BY_OFFENCE.items():
    for _method in _methods.split():
        setattr(LoopWithoutIO, _method, _refusal(_offence, _method))
