"""Faults that need runs of their own. Each is staged while the orders go on, and tells what it saw.

Their runs have negative numbers in the ledger.
"""

import asyncio
import itertools
from contextlib import suppress
from time import monotonic

from retoma import RetomaError, RunNotFound
from retoma.v1.history_pb2 import Payload
from retoma.v1.run_service_pb2 import ResumeRequest
from tests.faults.chaos import audit, cast, ledger, triggers
from tests.support.dumps import traces
from tests.support.waiting import until

SCENES = (
    "lock_timeouts",
    "statement_timeouts",
    "deadly_task",
    "repeated_answers",
    "deploy",
    "bulk_retry",
    "erasure",
    "triggers",
)

_RUNS = 10
_PATIENCE = 90
_PAUSE = 0.1


class Scenes:
    """Each scene heals its fault, and returns the broken promises with their evidence."""

    def __init__(self, fleet):
        self._fleet = fleet
        self._client = fleet.clients[0]
        self._numbers = itertools.count(-1, -1)

    async def lock_timeouts(self):
        return await self._time_out("lock")

    async def statement_timeouts(self):
        return await self._time_out("statement")

    async def _time_out(self, what):
        numbers = self._take(_RUNS)
        runs = [
            await self._client.start(cast.parent, f"child{n}", id=f"parent{n}") for n in numbers
        ]
        for number in numbers:
            await self._until_asking(f"child{number}")
        async with self._fleet.timing_out(what, [run.id for run in runs]):
            await asyncio.gather(*(self._client.run(f"child{n}").signal(cast.go) for n in numbers))
        return audit.of_parents(await self._outcomes(runs))

    async def deadly_task(self):
        fleet, (culprit, *numbers) = self._fleet, self._take(1 + _RUNS)
        async with fleet.supervised():
            runs = [await self._client.start(cast.errand, n, False) for n in numbers]
            runs += [await self._client.start(cast.errand, culprit, True, id=f"culprit{culprit}")]
            # It takes a death for each halving of all that the first worker held.
            *others, last = await self._outcomes(runs, _PATIENCE + 40 * fleet.lease)
        logs = "".join(server.log for server in fleet.servers)
        return audit.of_deaths(others, last, runs[-1].id in logs)

    async def repeated_answers(self):
        stories = await asyncio.gather(*map(self._answer_twice, self._take(_RUNS)))
        return [broken for story in stories for broken in audit.of_answers(*story)]

    async def _answer_twice(self, number):
        token, runs, replies = f"token{number}", [], []

        async def answer(client, text):
            payload = Payload(json=f'"{text}"')
            request = ResumeRequest(token=token, payload=payload, request_id=f"{text}{number}")
            try:
                replies.append((await client._connection.call("Resume", request)).run_id)
            except RetomaError as error:
                replies.append(repr(error))

        for texts in (["first"], ["first", "second", "first"]):
            runs.append(await self._client.start(cast.approval, token))
            await self._until_asking(runs[-1].id)
            for text in texts:
                await answer(self._fleet.clients[len(replies) % 2], text)
        return [run.id for run in runs], replies, await self._outcomes(runs)

    async def deploy(self):
        fleet, numbers = self._fleet, self._take(_RUNS)
        signal = cast.refund, cast.Refund(cents=42)
        runs = [await self._client.start(cast.transfer, n, signal=signal) for n in numbers]

        def entries():
            return [entry for entry in ledger.read(fleet.ledger) if entry.order in numbers]

        async def are_stopped():
            statuses.update({run.id: (await run.describe()).status for run in runs})
            return "running" not in statuses.values()

        statuses = {}
        await _until(lambda: len({it.order for it in entries() if "pays" in it.step}) == _RUNS)
        await fleet.deploy({cast.RELEASE: "2"})
        await _until(are_stopped)
        await fleet.deploy({cast.RELEASE: "1"})
        outcomes = dict(zip(numbers, await self._outcomes(runs), strict=True))
        return audit.of_deploy(list(statuses.values()), outcomes, entries())

    async def bulk_retry(self):
        fleet, numbers = self._fleet, self._take(_RUNS)
        (outage := fleet.ledger.with_name(cast.OUTAGE)).touch()
        options = {"signal": (cast.verdict, "yes"), "labels": {"scene": str(numbers[0])}}
        runs = [await self._client.start(cast.sale, n, **options) for n in numbers]
        await self._outcomes(runs)
        outage.unlink()
        mended_at = monotonic()
        bulk = await self._client.bulk("retry", labels=options["labels"], rate=_RUNS)
        await fleet.kill_server()
        finished = await asyncio.wait_for(bulk.result(), _PATIENCE)
        outcomes = await self._outcomes(runs)
        entries = [entry for entry in ledger.read(fleet.ledger) if entry.order in numbers]
        return audit.of_retry(finished.done, outcomes, entries, mended_at)

    async def erasure(self):
        secret = f"customer{self._take(1)[0]}!"
        labels = {"customer": secret}
        runs = [
            await self._client.start(cast.account, secret, 2, labels=labels) for _ in range(_RUNS)
        ]
        await _until(lambda: anext(self._client.runs(parent=runs[-1].id), None))
        erasing = asyncio.wait_for(self._client.erase(labels=labels), _PATIENCE)
        await asyncio.gather(erasing, self._fleet.kill_server())
        return audit.of_erasure(await traces(self._fleet.database_url, secret))

    async def triggers(self):
        return await triggers.scene(self._fleet, self._take(_RUNS))

    def _take(self, count):
        return list(itertools.islice(self._numbers, count))

    async def _until_asking(self, run_id):
        async def is_asking():
            with suppress(RunNotFound):
                return [it async for it in self._client.approvals(run_id=run_id)]

        await _until(is_asking)

    async def _outcomes(self, runs, patience=_PATIENCE):
        """Each run's result, or else a sentence on why it has none."""

        async def outcome(run):
            try:
                return await asyncio.wait_for(run.result(), patience)
            except TimeoutError:
                return f"stuck: {(await run.describe()).explanation}"
            except RetomaError as error:
                return repr(error)

        return await asyncio.gather(*map(outcome, runs))


def _until(check):
    return until(check, timeout=_PATIENCE, pause=_PAUSE)
