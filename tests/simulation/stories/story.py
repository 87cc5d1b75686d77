"""What all stories share: their setting, and calls whose every reply is checked."""

import asyncio
from contextlib import suppress

from retoma._shared.errors import DeadlineExceeded, RetomaError, Unavailable
from retoma.v1.run_service_pb2 import PublishRequest, StartResponse

_CALL_TIMEOUT = 5.0


class Story:
    """`play` must end once the faults stop. `check` is called when every run has ended."""

    # The share of seeds that play it.
    share = 0.25
    # The workflows and activities that workers need for it.
    code = ()
    suits_fair_weather = True

    def __init__(self, cluster, witness, weather):
        self.cluster = cluster
        self.witness = witness
        self.weather = weather
        self.dice = weather.dice
        self.client = cluster.connect()

    async def play(self):
        raise NotImplementedError

    def check(self):
        pass

    def pause(self, longest):
        return asyncio.sleep(self.dice.uniform(0, longest))

    async def until(self, holds):
        """Look into the store now and then, which tells nobody of its changes."""
        while not holds():  # noqa: ASYNC110
            await asyncio.sleep(0.5)

    def request(self, what, act, happened):
        return Request(self, what, act, happened)


class Request:
    """One thing that a caller asks for, sent as over HTTP: the same bytes until there is a reply.

    `act` makes the call on the client that it is given. `happened` looks into the store, and says
    whether the request has had its effect.
    """

    def __init__(self, story, what, act, happened):
        self.what = what
        self.done = False
        self.refusal = self.reply = None
        # A try that got no reply, or a copy of one, may still reach a server after a refusal.
        self.may_linger = False
        self._story = story
        self._act = act
        self._happened = happened

    async def send(self):
        """Return whether it is done."""
        client = self._story.cluster.connect()
        self._network = client._connection.transport
        read = client._connection.call

        def call(method, request, **options):
            # A delete first asks which run has the id.
            return (read if method == "Describe" else self._call)(method, request, **options)

        client._connection.call = call
        try:
            await self._act(client)
        except RetomaError as error:
            if error is not self.refusal:
                raise
        return self.done

    async def repeat(self, *, undone=False):
        """Send a request that is done once more, as a caller does who has crashed meanwhile."""
        first = self.reply
        if undone:  # it has had its effect, of which the store now shows nothing
            self._happened = lambda: True
        with suppress(RetomaError):  # `_call` has complained of it
            await self._call(*self._sent)
        same = _comparable(self._sent[1], self.reply) == _comparable(self._sent[1], first)
        self._require(same, f"got {first} first, and then {self.reply}")
        self._story.weather.counts["repeated request"] += 1

    def check_refusal(self, *, final=False):
        """With `final`, not even a try that lingers may have an effect after the refusal."""
        if self.refusal and (final or not self.may_linger):
            self._require(not self._happened(), f"was refused, and had its effect: {self.refusal}")

    async def _call(self, method, request, **_):
        self._sent, network = (method, request), self._network
        while True:
            had_happened = self._happened()
            try:
                self.reply = await network.call(method, request, _CALL_TIMEOUT)
            except (Unavailable, DeadlineExceeded):
                self.may_linger = True
                await self._story.pause(1)
            except RetomaError as error:
                self._require(not had_happened, f"had its effect, and was refused: {error}")
                self.refusal = error
                raise
            else:
                self._require(self._happened(), "is said to be done, and is not stored")
                self.done = True
                return self.reply
            finally:
                self.may_linger |= network.has_repeated

    def _require(self, holds, problem):
        self._story.witness.require(holds, "promise 8", f"{self.what} {problem}")


def _comparable(request, reply):
    """`created` tells a repeat from the first call, and only a key keeps an event's count."""
    if isinstance(request, PublishRequest) and not request.key:
        return None
    return reply.id if isinstance(reply, StartResponse) else reply
