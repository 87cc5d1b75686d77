"""Defines what workers, clients and servers agree on about the protocol's messages."""

from hashlib import blake2b

from retoma.v1 import history_pb2 as history
from retoma.v1.history_pb2 import KIND_STARTED, Event

# The revision of the worker protocol that this release speaks. That of 0.1.0 is zero.
PROTOCOL = 2
# The first revision in which a large input travels as its difference from an earlier one.
WITH_STEP_INPUTS = 2
# The first in which the server keeps usage and budgets.
WITH_BUDGETS = 2
# The first in which a worker polls on its report stream, and may send a report apart from that.
WITH_ONE_STREAM = 2

# The origin of a call through a stub, which stands for whichever function has its name.
STUB = "?"

# The kinds of event, by their role. history.proto reserves a range of numbers for each role, so
# that a kind of a later release is still known for what it is.
# What a run's code is fed.
INPUTS = frozenset(range(history.KIND_ACTIVITY))
# The inputs that come from callers, and belong to no step.
MESSAGES = frozenset({history.KIND_SIGNAL, history.KIND_UPDATE, history.KIND_STOP_UPDATE})
# The inputs that say how a step stands.
OUTCOMES = frozenset({history.KIND_RESULT, history.KIND_TIMER_FIRED, history.KIND_CHILD_STARTED})
# The commands that begin a step, and those that end the code.
STEPS = frozenset(range(history.KIND_ACTIVITY, history.KIND_COMPLETE))
ENDINGS = frozenset({history.KIND_COMPLETE, history.KIND_FAIL, history.KIND_CONTINUE})
COMMANDS = STEPS | ENDINGS
# The steps that send another run a message.
SENDS = frozenset({history.KIND_SEND_SIGNAL, history.KIND_SEND_CANCEL})
# The parts of `Event.call_digest`.
CALL_ARGUMENTS, CALL_TASK = slice(8), slice(8, None)
UNKNOWN_STEPS = STEPS - set(history.Kind.values())

ReadKey = tuple[int, int, str]
# A longer answer is left out of the record of decisions.
LONGEST_ANSWER = 256 * 1024


def sent_value(command: Event) -> bytes:
    """Return the digest by which a signal that a run sends is the same as another."""
    return command.call_digest or command.digest


def sent_message(command: Event) -> tuple[str, str, bytes]:
    """Return what a run's equal signals have in common. Their occurrence tells them apart."""
    return command.run_id, command.name, sent_value(command)


def is_closed(status: int) -> bool:
    """Return whether a run with this status has ended."""
    return status >= history.STATUS_COMPLETED


def has_ended(reply_status: int) -> bool:
    """Return whether an update with this status has its final reply."""
    return reply_status >= history.REPLY_STATUS_COMPLETED


def read_key(event: Event) -> ReadKey:
    """Return what an input has in common with its entry in `Record.reads`."""
    if event.kind == KIND_STARTED:
        return KIND_STARTED, event.step, event.name
    return event.kind, event.number if event.kind in MESSAGES else event.step, ""


# A command's preview ends with this if it does not hold the whole input.
PREVIEW_CUT = "…"


def prompt_digest(prompt: str, data: str = "") -> bytes:
    """Return what stands for a question in the signal that answers it."""
    question = f"{prompt}\0{data}" if data else prompt
    return blake2b(question.encode(errors="replace"), digest_size=8).digest()


def asks(budget: history.Budget) -> bool:
    """Return whether a person is asked for more when the budget is spent."""
    return budget.when_spent == history.WHEN_SPENT_ASK


def when_spent_of(is_asking: bool) -> "history.WhenSpent.ValueType":
    return history.WHEN_SPENT_ASK if is_asking else history.WHEN_SPENT_RAISE
