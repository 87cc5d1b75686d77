"""Recognises a repeated answer, and tells it from another call with the same request id."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from hashlib import blake2b
from typing import NamedTuple

from retoma._payloads import wire
from retoma._shared.errors import AlreadySent, HookClosed, RunExists
from retoma._shared.sizes import LARGE
from retoma.v1.history_pb2 import Payload
from retoma.v1.storage_pb2 import Message, RetrySpan, RunState
from retoma_server.core.run import Run


def dedupe_key_of(request_id: str) -> str:
    """Return the dedupe key that a run keeps for any call with this request id."""
    return f"r:{request_id}"


def lasting(dedupe_key: str) -> str:
    """Return a key that moves on to a restart of its run. `commit_linked` knows the prefix."""
    return f"s:{dedupe_key}"


def reused_key(dedupe_key: str) -> str:
    """Return the dedupe key which says that an earlier execution of the id had this one first."""
    return f"again:{digest(dedupe_key)}"


def answered_key(request_id: str) -> str:
    """Return the dedupe key which says that a call with this request id answered a question."""
    return lasting(f"a:{digest(request_id)}")


def fingerprint(payload: Payload) -> str:
    """Return a digest that is the same however a small payload is spaced or ordered."""
    if len(text := wire.text_of(payload)) < LARGE:
        with suppress(ValueError, RecursionError):
            text = json.dumps(json.loads(text), sort_keys=True)
    return digest(text, wire.bytes_of(payload).hex())


def digest(*parts: str) -> str:
    return blake2b("\x1f".join(parts).encode(), digest_size=16).hexdigest()


def answered_otherwise(question: str) -> HookClosed:
    return HookClosed(
        f"{question} was already given another answer under the same idempotency key: that "
        "answer stands, and a new one needs a new key"
    )


@dataclass(frozen=True, slots=True)
class AnswerKeys:
    """Holds the dedupe keys of one answer: for the call, the question and the answer itself.

    A 0.1.0 server keeps and reads only `call`, so `detailed` says that the others were kept too.
    """

    call: str
    detailed: str
    question: str
    answer: str

    @classmethod
    def of(cls, request_id: str, question: str, answer: str) -> "AnswerKeys":
        """Build the dedupe keys from the question's identity and the answer's fingerprint."""
        return cls(
            dedupe_key_of(request_id),
            answered_key(request_id),
            lasting(f"a:{digest(request_id, question)}"),
            lasting(f"a:{digest(request_id, question, answer)}"),
        )

    def all(self) -> set[str]:
        return {self.call, self.detailed, self.question, self.answer}

    def is_repeat(self, run: Run, question: str) -> bool:
        """Return whether the run has had this answer.

        Raises `HookClosed`, naming `question`, if the same call gave it another answer.
        """
        if run.has_seen(self.answer):
            return True
        if run.has_seen(self.question):
            raise answered_otherwise(question)
        return run.has_seen(self.call) and not (run.has_seen(self.detailed) or run.is_replaced)

    def remember(self, run: Run) -> None:
        run.remember_unseen(sorted(self.all()))


def request_id_of(message: Message) -> str:
    """Return what names a signal or a cancel to its target, or "" if 0.1.0 sent it."""
    return message.request_id or message.signal.request_id


def is_merged(span: RetrySpan) -> bool:
    """Return whether the span stands for all the oldest retries, whose sends are not known."""
    return not span.number


class Sender(NamedTuple):
    """Describes the run that sends a signal or a cancel to an id."""

    run: bytes
    id: str
    rerun_at: float
    # Its last retries, if they had this message to send and ended without settling it.
    unsettled: Sequence[RetrySpan]
    # The lasting key of this very message. The sender's retry sends another in its place.
    message_key: str
    # When an earlier execution saw this signal arrive, or zero.
    arrived_at: float

    @classmethod
    def of(
        cls, run: bytes, number: int, message: Message, unsettled: Sequence[RetrySpan]
    ) -> "Sender":
        """Describe the sender of the message that has this place in its outbox."""
        message_key = lasting(f"m:{run.hex()}:{number}:sent")
        arrived_at = message.signal.arrived_at
        return cls(run, message.sender_id, message.rerun_at, unsettled, message_key, arrived_at)

    def sends_again_to(self, target: RunState) -> bool:
        """Return whether the sender began this execution itself, after the message's first try.

        Raises `RunExists` if it may have, since either guess could be a wrong payment.
        """
        if self.run in target.lineage + target.parent:
            return True
        during = [it for it in self.unsettled if it.began_at <= target.created_at <= it.ended_at]
        if not (during or 0 < self.rerun_at <= target.created_at):
            return False
        if target.restarted_by != self.id or any(map(is_merged, during)):
            raise RunExists(
                f"run {target.id!r} was started again during a retry of {self.id!r}, and its "
                "earlier execution has had this message. If the new one needs it too, send it "
                f"yourself. Then retry {self.id!r}, which goes on without sending it"
            )
        return True


def has_had(run: Run, lasting_key: str, sender: Sender | None) -> bool:
    """Return whether a message with this key has reached any execution of the run's id."""
    if sender is not None and run.has_seen(sender.message_key):
        return True
    if sender is not None and run.state.created_at < sender.arrived_at:
        return True  # its key may have expired since
    if not (lasting_key and run.has_seen(lasting_key)):
        return False
    return sender is None or not sender.sends_again_to(run.state)


def other_values() -> AlreadySent:
    return AlreadySent(
        "this idempotency key was used before with other values, so this call was dropped: "
        "give it a key of its own"
    )
