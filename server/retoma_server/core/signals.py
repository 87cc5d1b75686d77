"""Accepts a signal into a run's inbox, or recognises it as a repeat."""

from dataclasses import dataclass, field

from retoma._payloads import wire
from retoma._shared.errors import (
    AlreadySent,
    HookClosed,
    LimitExceeded,
    PermissionDenied,
    RetomaError,
    RunClosed,
)
from retoma._shared.protocol import prompt_digest
from retoma.v1.history_pb2 import KIND_SIGNAL, Event, Payload, Status, Wait
from retoma_server.core import approvals, repeats, waits
from retoma_server.core.decision import Decision, Operation
from retoma_server.core.reading import Addressee, addressee, whole_inbox
from retoma_server.core.run import Wanted


class WaitOver(HookClosed):
    """The wait that a signal was addressed to is not open. Its history says what became of it."""


@dataclass(slots=True)
class Send(Operation[None]):
    """Adds a signal to a run's inbox, unless the run has had it."""

    name: str
    payload: Payload
    # A signal whose dedupe key the run holds is a repeat, and is dropped even if the run has ended.
    dedupe_key: str = ""
    actor: str = ""
    not_before: float = 0.0
    # The sender may answer a question, but not leave an answer for a later one.
    only_if_awaited: bool = False
    # Raised unless the signal is a repeat: what was accepted once is never refused later.
    refusal: RetomaError | None = None
    # The one wait that it answers; zero for whichever reads it.
    since: float = 0.0
    request_id: str = ""
    # The caller's key, which `dedupe_key` is made of, and whether other calls may not reuse it.
    key: str = ""
    refuse_repeat: bool = False
    # Whether a repeat of `dedupe_key` is refused if it has another name or payload.
    require_same: bool = False
    sender: repeats.Sender | None = None
    # Counts as `dedupe_key` does, and stays with the run's id when that is restarted.
    lasting_key: str = field(init=False, default="")
    _answer: repeats.AnswerKeys | None = field(init=False, default=None)
    # Says that the key answered this wait. A later execution has other waits, which it may answer.
    _wait_key: str = field(init=False, default="")
    # Says that this very call used the key.
    _own_key: str = field(init=False, default="")
    # The first says that the key's content is remembered, and the second what it was.
    _content: tuple[str, ...] = field(init=False, default=())

    def __post_init__(self) -> None:
        self.lasting_key = self.dedupe_key and repeats.lasting(self.dedupe_key)
        if self.since and self.request_id:
            question, answer = f"{self.name}\x1f{self.since!r}", repeats.fingerprint(self.payload)
            self._answer = repeats.AnswerKeys.of(self.request_id, question, answer)
        if self.since and self.key:
            self._wait_key = repeats.lasting(f"w:{self.since!r}:{self.key}")
        if self.key and self.request_id and self.refuse_repeat:
            self._own_key = repeats.lasting(f"c:{repeats.digest(self.key, self.request_id)}")
        if self.key or (self.require_same and self.dedupe_key):
            content = repeats.digest(self.dedupe_key, self.name, repeats.fingerprint(self.payload))
            digests = repeats.digest(self.dedupe_key), content
            self._content = tuple(repeats.lasting(f"v:{it}") for it in digests)

    def _keys(self) -> list[str]:
        keys = self.dedupe_key, self.lasting_key, self._wait_key, self._own_key, *self._content
        return [it for it in (*keys, self.sender and self.sender.message_key) if it]

    def wants(self) -> Wanted:
        dedupe_keys = set(self._keys())
        return Wanted(dedupe_keys=dedupe_keys | self._answer.all() if self._answer else dedupe_keys)

    def apply(self, decision: Decision) -> None:
        if self.is_repeat(decision):
            return
        wait, run = self.admit(decision), decision.run
        if self._answer is not None:
            self._answer.remember(run)
        if self._wait_key and run.has_seen(self.lasting_key):
            run.remember(repeats.reused_key(self.dedupe_key))
        for dedupe_key in self._keys():
            if dedupe_key not in run.dedupe_keys:
                run.remember(dedupe_key)
        event = Event(kind=KIND_SIGNAL, name=self.name, payload=self.payload, actor=self.actor)
        if wait is not None:
            event.wait, event.started_at = wait.number, wait.since
        asked = wait or _sole_wait(decision, self.name)
        if asked is not None and (asked.prompt or asked.HasField("data")):
            event.digest = prompt_digest(asked.prompt, wire.text_of(asked.data))
        if wait is not None or self.refuse_repeat:
            event.request_id = self.request_id
        decision.enqueue(event)
        if wait is not None:
            approvals.wait_answered(decision, wait, event)

    def is_repeat(self, decision: Decision) -> bool:
        run, run_id = decision.run, decision.state.id
        if self._answer and self._answer.is_repeat(run, f"signal {self.name!r} of run {run_id!r}"):
            return True
        if self._own_key and run.has_seen(self._own_key):
            return True
        is_here = self.dedupe_key and run.has_seen(self.dedupe_key)
        if not (is_here or repeats.has_had(run, self._wait_key or self.lasting_key, self.sender)):
            return False
        if self.require_same and [*map(run.has_seen, self._content)] == [True, False]:
            raise repeats.other_values()
        if self.key and self.refuse_repeat:
            raise AlreadySent(
                f"run {run_id!r} has already had a signal with the key {self.key!r}, so this one "
                "was dropped: to send another, give it a new key, or none"
            )
        return True

    def admit(self, decision: Decision) -> Wait | None:
        """Raise if the run cannot take this signal. Returns the wait that it is addressed to."""
        state, limits = decision.state, decision.world.limits
        if self.refusal is not None and not self.since:
            raise self.refusal
        if decision.run.closed:
            status = Status.Name(state.status).removeprefix("STATUS_").lower()
            raise RunClosed(f"run {state.id!r} has ended ({status}) and takes no more signals")
        wait = self._addressed_wait(decision) if self.since else None
        if self.refusal is not None:
            raise self.refusal
        if self.only_if_awaited and all(
            it.unlisted for it in ([wait] if wait else _open_waits(decision, self.name))
        ):
            raise PermissionDenied(
                f"run {state.id!r} is not waiting for signal {self.name!r}, and an approver may "
                "send no other: `retoma approvals` lists what can be answered"
            )
        waiting = state.accepted - state.consumed
        if waiting >= limits.inbox_inputs or state.inbox_bytes >= limits.inbox_bytes:
            raise LimitExceeded(
                f"run {state.id!r} has {waiting:,} unread inputs of {state.inbox_bytes:,} bytes, "
                f"and the limits are {limits.inbox_inputs:,} and {limits.inbox_bytes:,}: "
                "check that a worker is running it"
            )
        return wait

    def _addressed_wait(self, decision: Decision) -> Wait:
        run_id, asked = decision.state.id, _open_waits(decision, self.name)
        wait = next((wait for wait in asked if waits.is_same(wait.since, self.since)), None)
        if wait is None:
            raise WaitOver(f"run {run_id!r} no longer waits for this signal {self.name!r}")
        if not wait.number and wait.prompt != asked[0].prompt:
            raise HookClosed(
                f"run {run_id!r} follows the rules of Retoma 0.1.0, by which an earlier wait for "
                f"signal {self.name!r} could take this answer: answer that one first, or send a "
                "plain signal"
            )
        return wait


@dataclass(slots=True)
class Preview(Operation[Addressee | None]):
    """Finds out who would read a signal, and stores nothing. A repeat gives None."""

    send: Send

    def wants(self) -> Wanted:
        return self.send.wants()

    def apply(self, decision: Decision) -> Addressee | None:
        send, state = self.send, decision.state
        if send.is_repeat(decision):
            return None
        if (wait := send.admit(decision)) is not None:
            return addressee(decision, wait.schema, wait=wait.number)
        # With unread inputs, the code may be waiting for another type by the time it reads this.
        asked = _open_waits(decision, send.name) if state.accepted == state.consumed else []
        return addressee(decision, asked[0].schema if asked else "")


def _sole_wait(decision: Decision, name: str) -> Wait | None:
    """Return the wait that the sender of a plain signal has answered, if that is clear."""
    pages, state = waits.pages_of(decision.run), decision.state
    if len(pages) != 1 or state.accepted > state.consumed:
        return None
    asked = [wait for wait in pages[0].waits if wait.signal == name]
    return asked[0] if len(asked) == 1 and not asked[0].selective else None


def _open_waits(decision: Decision, name: str) -> list[Wait]:
    """Return the waits for a signal in the order in which it is offered: handlers come last."""
    pages = waits.pages_of(decision.run)
    named = [wait for item in pages for wait in approvals.dated(item) if wait.signal == name]
    if not named:
        return []
    named.sort(key=lambda wait: (wait.number < 0, wait.since))
    answered = waits.Answered(whole_inbox(decision))
    return [w for w in named if not answered.takes(w) and not 0 < w.until <= decision.now]
