"""Streams through lost messages, lost workers and lost servers."""

import asyncio

import pytest

from retoma import Retry, Unauthenticated, activity, activity_info, emit, workflow
from retoma_server.api import tokens
from retoma_server.engine.config import Config
from tests.features.streams.reading import RESET, read, values
from tests.support.proxy import LossyTransport
from tests.support.waiting import until


class Dictation:
    """A workflow whose activity emits what the test tells it to, until it is told None."""

    def __init__(self):
        self._words = words = asyncio.Queue()

        @activity(retry=Retry(first_delay=0))
        async def take_down() -> int:
            while (word := await words.get()) is not None:
                await emit(word)
            return activity_info().attempt

        @workflow
        async def dictate() -> int:
            await emit("begin")
            return await take_down()

        self.workflow, self.code = dictate, (dictate, take_down)

    def say(self, *words):
        for word in words:
            self._words.put_nowait(word)

    async def begin(self, client):
        self.run = await client.start(self.workflow)
        self.stream = self.run.stream()
        assert (await anext(self.stream)).value == "begin"

    async def echo(self, word):
        self.say(word)
        assert (await anext(self.stream)).value == word

    async def rest(self, *words):
        self.say(*words, None)
        return values(await read(self.stream))


@pytest.mark.parametrize("lost", ["drop_request", "drop_reply"])
async def test_repeated_reports_add_each_chunk_once(served, lost):
    dictation, client = Dictation(), await served.connect(served.main)
    link = LossyTransport.around(client)
    lose_one = getattr(link, lost)
    await served.worker(*dictation.code, client=client)
    lose_one("Report")
    await dictation.begin(served.client)

    for word in "abc":
        lose_one("Report")
        await dictation.echo(word)

    assert await dictation.rest("d", "e") == ["d", "e"]
    assert values(await read(dictation.run.stream())) == ["begin", *"abcde"]
    assert await dictation.run.result() == 1 and link.dropped.total() == 4


async def test_an_attempt_that_is_handed_back_is_withdrawn(served):
    dictation = Dictation()
    leaving = await served.worker(*dictation.code)
    await dictation.begin(served.client)
    await dictation.echo("half")

    await served.stop(leaving)
    await served.worker(*dictation.code)

    assert await dictation.rest("whole") == [RESET, "whole"]
    assert await dictation.run.result() == 1
    begin, half, reset, whole = await read(dictation.run.stream())
    assert begin.source != half.source == reset.source != whole.source


@pytest.mark.parametrize("hints", [True, False])
@pytest.mark.slow
async def test_a_reader_on_another_server_follows_live_and_outlasts_that_server(cluster, hints):
    dictation = Dictation()
    await cluster.start(listen=hints, engine=Config(cache_size=0))
    other = await cluster.server(listen=hints)
    await until(lambda: cluster.main.engine.membership.peers and other.engine.membership.peers)
    await cluster.worker(*dictation.code)
    await dictation.begin(await cluster.connect(other, cluster.main))
    for word in "abc":
        await dictation.echo(word)
    assert len(other.engine.streams) == 1

    await cluster.stop(other)

    assert await dictation.rest("d", "e") == ["d", "e"]


async def test_a_revoked_token_reads_no_more_of_an_open_stream(cluster):
    dictation, server = Dictation(), await cluster.server(auth=True, engine=Config(lease=3))
    store = server.engine.store.tokens
    worker, reader = [
        await cluster.connect(server, token=await tokens.create(store, role, role, "default"))
        for role in ("worker", "client")
    ]
    await cluster.worker(*dictation.code, client=worker)
    await dictation.begin(reader)

    await store.revoke("default", "client")

    with pytest.raises(Unauthenticated):
        await until(lambda: dictation.echo("more"))


async def test_a_reader_who_keeps_up_costs_no_query(served, monkeypatch):
    dictation, queries = Dictation(), []
    await served.worker(*dictation.code)
    await dictation.begin(served.client)
    await dictation.echo("first")
    store = served.main.engine.store.streams
    really_read = store.read
    monkeypatch.setattr(store, "read", lambda *args: queries.append(args) or really_read(*args))

    for number in range(50):
        await dictation.echo(number)

    # The check for lost hints may see a commit a moment before the engine does.
    assert len(queries) < 10
