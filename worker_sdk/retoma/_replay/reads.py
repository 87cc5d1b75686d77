"""Records what a run's code made of its inputs, where the inputs alone do not say.

A *read* is an `Event` in `Record.reads`. It has the kind of the input that it is about, and then:

- a signal's or an update's `number`, or a result's `step`, with a filling as `payload`, or
  `options.rejection`;
- for the run's own input: an argument's place from 1 as `step`, with a filling; a parameter's
  `name`, with the default that it had; or only `parameters`, the names of unnamed arguments.

If decoding respelled a value, `preview` has its JSON as the code saw it, for `drift` to compare.
"""

from collections.abc import Iterable
from typing import Protocol

from retoma._payloads.wire import body_of, write
from retoma._replay.filling import filled
from retoma._replay.transcript import Transcript
from retoma._shared.protocol import ReadKey, read_key
from retoma.v1.history_pb2 import Event
from retoma.v1.worker_service_pb2 import Turn


class Reread(Exception):
    """A later turn fixed an input that this replay has read otherwise. It must start over."""

    def __init__(self, known: dict[ReadKey, Event], turn: int) -> None:
        self.known = known
        self.turn = turn


class Recording(Protocol):
    """Says where a new read is written: to the live turn and the transcript, if they exist."""

    turn: Turn | None
    transcript: Transcript | None


class Reads:
    """Keeps the reads of one history, and records new ones."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._known: dict[ReadKey, Event] = {}
        self._known_until = 0
        self._inherited: dict[ReadKey, Event] = {}
        # Made during replay, by code that fills in more than the old did. The next turn has them.
        self._late: dict[ReadKey, Event] = {}
        # Names of inherited signals that a 0.1.0 worker rejected without saying which they were.
        self.untraced: list[str] = []
        # The steps that are hooks, whose answers every release has checked against a schema.
        self.hooks: set[int] = set()

    def inherit(self, read: Event) -> None:
        self._inherited[read_key(read)] = read

    def resume(self, earlier: Reread) -> None:
        """Begin with all that an abandoned replay had learnt."""
        self._known, self._known_until = earlier.known, earlier.turn

    def learn(self, reads: Iterable[Event], turn: int) -> bool:
        """Take in the reads of a turn that is about to be replayed. Raises `Reread`.

        Returns whether any of them is a rejection.
        """
        misread = rejects = False
        for read in reads:
            rejects |= read.options.HasField("rejection")
            if turn > self._known_until:
                own = self._known[read_key(read)] = Event()
                own.CopyFrom(read)  # or it would keep the whole record that it came in
                misread |= self._late.pop(read_key(read), own) != own
        if misread:
            raise Reread(self._known, turn)
        return rejects

    def find(self, key: ReadKey, *, inherited: bool) -> Event | None:
        read = self._late.get(key) or self._known.get(key)
        if read is None and inherited:
            read = self._inherited.get(key)
        if read is not None:
            self._transcribe(read)
        return read

    def add(self, read: Event) -> None:
        self._transcribe(read)
        if (turn := self._recording.turn) is None:
            self._late[read_key(read)] = read
        else:
            self._known[read_key(read)] = read
            turn.record.reads.append(read)

    def add_late(self) -> None:
        """Put what replay has filled in into the turn that is beginning."""
        while self._late:
            self.add(self._late.pop(next(iter(self._late))))

    def carry(self, unread: Iterable[Event]) -> None:
        """Complete signals that go on to another history, if a `match` has seen them in this."""
        for event in unread:
            read = self.find(read_key(event), inherited=event.inherited)
            if read is not None and read.HasField("payload"):
                checked = event.payload.checked
                write(event.payload, filled(body_of(event.payload), read.payload))
                event.payload.checked = checked

    def _transcribe(self, read: Event) -> None:
        if transcript := self._recording.transcript:
            transcript[-1].reads.append(read)
