"""Changed code is deployed under open runs and rolled back, and a run that failed is forked."""

import asyncio
import itertools
import json

from retoma import InvalidPayload, RunClosed, RunFailed
from retoma.v1.history_pb2 import CHECK_NOTHING, KIND_BLOCKED, KIND_SIGNAL, STATUS_BLOCKED
from tests.simulation.stories import releases
from tests.simulation.stories.releases import AMOUNT, CHANGES, Order, Refund, finish, release
from tests.simulation.stories.story import Story


class Deploys(Story):
    code = release().code

    async def play(self):
        releases.current.books = self._books = releases.Books()
        self._change = None if self.weather.fair else self.dice.choice(CHANGES)
        # By run id: the refunds sent to it, and what it returned or showed to its last step.
        self._refunds, self._seen = {}, {}
        self._forks = {}
        self._numbers = itertools.count()
        transfers = asyncio.gather(*(self._transfer() for _ in range(self.dice.randint(1, 2))))
        await asyncio.gather(transfers, self._deploy(transfers))

    def check(self):
        for run_id, seen in self._seen.items():
            self._check_past(run_id, seen)
            refunds = self._refunds[self._forks.get(run_id, run_id)]
            doubtful = {name for name, it in refunds.items() if it.refusal and it.may_linger}
            handled = [name for name in seen if name.startswith("refund") and name not in doubtful]
            unfit = self._never_fitted(self._forks.get(run_id, run_id))
            sent = [name for name, it in refunds.items() if it.done and name not in unfit]
            self._require(handled == sent, f"{run_id} was sent {sent}, and handled {handled}")
        for fork, source in self._forks.items():
            self._require(self._seen[fork] == self._seen[source], f"{fork} has another past")
            steps = {(name, key) for name, key, _ in self._calls(fork)}
            failed = {(name, key) for name, key, _ in self._calls(source)[-1:]}
            problem = f"{fork} ran {steps}, and its source failed at {failed}"
            self.witness.require(steps == failed, "promise 2", problem)
        for state in self._states():
            for event in self.witness.events_of(state.id, KIND_BLOCKED):
                if not self.witness.excuses(reason := event.failure.message):
                    self.witness.require(self._change, "promise 6", f"{state.id}: {reason}")
                    self.weather.counts["run blocked by a deploy"] += 1

    def _never_fitted(self, run_id):
        """Refunds that came before any code was known, and that their first reader rejected."""
        records = self.witness.histories[self.witness.tables.ids["default", run_id]]
        reads = (read for record, _ in records for read in record.reads)
        rejected = {read.number for read in reads if read.options.HasField("rejection")}
        return {
            json.loads(event.payload.json)["name"]
            for event in self.witness.events_of(run_id, KIND_SIGNAL)
            if event.number in rejected and event.payload.checked == CHECK_NOTHING
        }

    def _check_past(self, run_id, seen):
        for name, _, given in self._calls(run_id):
            if name == "note":
                same = given == seen[: len(given)]
                self._require(same, f"{run_id} had seen {given}, and later {seen}")
                continue
            source, target, *money = given
            self._require((source, target) == ("buyer", "seller"), f"the {source} paid {target}")
            problem = f"{run_id} paid {AMOUNT} with no memo set, and {money} arrived"
            self.witness.require(money == [str(AMOUNT), False], "values", problem)

    async def _deploy(self, transfers):
        if not self._change:
            return
        await asyncio.sleep(self.dice.uniform(1, 5))
        changed = release(self._change).code
        self.weather.note(f"deploy with {self._change}")
        self.cluster.deploy(self.code, changed)
        await asyncio.sleep(self.dice.choice([1, 3, 5]))
        self.cluster.deploy(changed, self.code)
        # The rollback alone must free every run, except those that the changed code took further.
        await self.until(lambda: transfers.done() or self._only_the_change_can_help())
        if not transfers.done():
            self.cluster.add_worker(changed)

    def _only_the_change_can_help(self):
        waiting = [state for state in self._states() if not state.closed_at]
        return waiting and all(
            state.status == STATUS_BLOCKED
            and {state.id, self._forks.get(state.id)} & self._books.advanced
            for state in waiting
        )

    async def _transfer(self):
        await self.pause(3)
        run_id = await self._start()
        self._refunds[run_id] = {}
        for _ in range(self.dice.randint(0, 3)):
            await self.pause(2)
            await self._refund(run_id)
        await self.pause(4)
        run = self.client.run(run_id)
        try:
            await run.signal(finish)
            self._seen[run_id] = await run.result()
        except (RunFailed, RunClosed) as error:
            self._require("doomed" in str(error), f"{run_id} was lost: {error}")
            if "doomed" in str(error):
                self._seen[run_id] = self._calls(run_id)[-1][2]
                await self._fork(run_id)

    async def _start(self):
        dice = self.dice
        fields = {"failures": dice.choice([0, 2, 4]), "doomed": dice.random() < 0.3}
        for typed in (dice.random() < 0.5, None):
            name = f"transfer-{next(self._numbers)}"
            order = _message(Order, typed, name=name, **fields)
            workflow = release().transfer if typed else "transfer"
            start = self.request(
                f"the start of {name}",
                lambda client: client.start(workflow, order, id=name),  # noqa: B023
                lambda: bool(self.witness.state_of(name)),  # noqa: B023
            )
            if await self._send(start):
                return name
            self.cluster.later(self._finish_if_started(start, name))

    async def _finish_if_started(self, start, name):
        """A start that was refused has no effect, unless an earlier try is still on its way."""
        await self.until(lambda: self.witness.state_of(name))
        start.check_refusal()
        await self.client.run(name).terminate()

    async def _refund(self, run_id):
        for typed in (self.dice.random() < 0.5, None):
            name = f"refund-{next(self._numbers)}"
            payload = _message(Refund, typed, name=name)
            signal = release().refund if typed else "refund"
            refund = self._refunds[run_id][name] = self.request(
                f"{name} of {run_id}",
                lambda client: client.run(run_id).signal(signal, payload),  # noqa: B023
                lambda: any(f'"{name}"' in it for it in self.witness.accepted),  # noqa: B023
            )
            if await self._send(refund):
                return

    async def _send(self, request):
        if await request.send():
            if self.dice.random() < 0.3:
                await self.pause(2)
                await request.repeat()
        else:
            expected = self._change and isinstance(request.refusal, InvalidPayload)
            self._require(expected, f"{request.what} was refused: {request.refusal}")
        return request.done

    async def _fork(self, source):
        name = f"fork-{source}"
        self._forks[name] = source
        fork = self.request(
            f"the fork of {source}",
            lambda client: client.run(source).fork(id=name),
            lambda: bool(self.witness.state_of(name)),
        )
        await self._send(fork)
        self._seen[name] = await self.client.run(name).result()
        self.weather.counts["fork"] += 1

    def _calls(self, run_id):
        return [call[1:] for call in self._books.calls if call[0] == run_id]

    def _states(self):
        return [state for state in self.witness.states().values() if state.workflow == "transfer"]

    def _require(self, holds, problem):
        self.witness.require(holds, "promise 7", f"with {self._change or 'no change'}, {problem}")


def _message(model, typed, **fields):
    """As the app's own type, as JSON without the defaults, or with None as JSON for any release."""
    if typed is None:
        return {**fields, "currency": "EUR"}
    return model(**fields) if typed else fields
