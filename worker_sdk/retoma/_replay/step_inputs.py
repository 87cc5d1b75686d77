"""Chooses how each large input of a run's activities is sent to the server."""

from collections import defaultdict
from typing import NamedTuple

from retoma._payloads.signature import Call
from retoma._payloads.splicing import Texts, difference, texts_of
from retoma._replay.digests import GrowingDigest
from retoma.v1.history_pb2 import Event
from retoma.v1.worker_service_pb2 import Turn

# A smaller input is sent whole, and is stored only while its activity is pending.
LARGE_INPUT = 4096
# An input stands alone if rebuilding it would read more than this many times its own size. Each
# link of a chain counts for some bytes, since it is a row to read.
_LONGEST_CHAIN = 4
_LINK_BYTES = 256


class _Base(NamedTuple):
    """An input that the server has stored, and the bytes that must be read to rebuild it."""

    step: int
    chain: int
    texts: Texts


class StepInputs:
    """Remembers each activity's last large input, so that the next is sent as a difference."""

    def __init__(self) -> None:
        # Whether the server takes differences.
        self.enabled = False
        # The calls that the live turn has sent in this way, by step.
        self.sent: dict[int, Call] = {}
        self.digests: dict[str, GrowingDigest] = defaultdict(GrowingDigest)
        self._bases: dict[str, _Base] = {}

    def send(self, turn: Turn, command: Event, call: Call, size: int) -> None:
        """Add the input of a live command to its turn."""
        texts, base = texts_of(call), self._bases.get(command.name, _Base(0, 0, {}))
        body = difference(call, texts, base.step, base.texts).SerializeToString()
        chain = base.chain + len(body) + _LINK_BYTES
        if base.step and chain > _LONGEST_CHAIN * size:
            body = difference(call, texts, 0, {}).SerializeToString()
            chain = len(body) + _LINK_BYTES
        turn.step_inputs[command.step], command.input_chain = body, chain
        self._bases[command.name] = _Base(command.step, chain, texts)
        self.sent[command.step] = call

    def replayed(self, command: Event, call: Call) -> None:
        """Note a stored input that the code has made again, as the command's digest shows."""
        # The digest does not cover the traits.
        texts = texts_of(call, with_traits=False)
        self._bases[command.name] = _Base(command.step, command.input_chain, texts)
