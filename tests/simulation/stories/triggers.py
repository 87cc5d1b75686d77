"""Events start, restart, debounce and cancel runs: each once and in order, whatever fails."""

import json
from collections import Counter

from retoma import Signal, Trigger, sleep, workflow
from retoma.v1.history_pb2 import STATUS_CANCELLED, Event
from retoma.v1.triggers_pb2 import (
    REACTION_STATE_DONE,
    REACTION_STATE_PENDING,
    REACTION_STATE_REFUSED,
)
from tests.simulation.stories.story import Story

_DEBOUNCE = 1.0

shop = Signal("shop", dict[str, int | str])


def on(what, **options):
    return [Trigger(shop, match={"what": what}, **options)]


@workflow(start_on=on("open", id="cart-{cart}"), cancel_on=on("close", id="cart-{cart}"))
async def cart(event: dict[str, int | str]) -> None:
    await sleep(1000)


@workflow(start_on=on("ring", id="bell", if_ended="restart") + on("knock"))
async def bell(event: dict[str, int | str]) -> None:
    pass


@workflow(start_on=on("type", id="draft", debounce=_DEBOUNCE))
async def draft(event: dict[str, int | str]) -> None:
    pass


class Triggers(Story):
    code = (cart, bell, draft)

    async def play(self):
        dice, store = self.dice, self.witness.store
        await self.until(lambda: store.members.triggers_of("default"))
        self._sent = [{"what": dice.choice(["ring", "knock", "type", "type"])} for _ in range(5)]
        self._sent += [{"what": "open"}]  # it makes no id
        dice.shuffle(self._sent)
        for number in range(dice.randint(1, 2)):
            place = dice.randint(0, len(self._sent))
            self._sent[place:place] = [{"what": it, "cart": number} for it in ("open", "close")]
        for number, event in enumerate(self._sent):
            event["number"] = number
            await self.pause(dice.choice([0, 0, 0.5, 2]))
            await (request := self._request(event)).send()
            self._require(request.done, f"{request.what} was refused: {request.refusal}")
            if dice.random() < 0.2:
                await request.repeat()
        rows = self.witness.tables.reactions.values()
        await self.until(lambda: all(row.state != REACTION_STATE_PENDING for row in rows))
        for state in list(self.witness.states().values()):
            if state.workflow == "cart" and not (state.closed_at or state.cancel_stage):
                self._require(False, f"{state.id} was opened and closed, and goes on")

    def check(self):
        witness, stored = self.witness, self._stored()
        runs = {
            key: json.loads(records[0][0].events[0].start.args[0].json)["number"]
            for key, records in witness.histories.items()
            if witness.states()[key].workflow in ("cart", "bell", "draft")
        }
        started = Counter(runs.values())
        typed = [it for it in self._sent if it["what"] == "type"]
        for event in self._sent:
            row, what = stored[event["number"]], event["what"]
            [state] = [
                it.state for it in witness.tables.reactions.values() if it.event == row.new.id
            ]
            is_done, count = state == REACTION_STATE_DONE, started[event["number"]]
            self._require(count == (is_done and what != "close"), f"{event} started {count} runs")
            if what == "open" and "cart" not in event:
                self._require(state == REACTION_STATE_REFUSED, f"{event} was not refused")
            elif what in ("open", "close", "knock"):
                self._require(is_done, f"{event} had no effect")
            elif event in typed[-1:]:
                self._require(is_done, f"{event} was the last, and started nothing")
        for key, number in runs.items():
            state, (_, at) = witness.states()[key], witness.histories[key][0]
            if state.workflow == "cart":
                self._require(state.status == STATUS_CANCELLED, f"{state.id} was not cancelled")
            early = state.workflow == "draft" and at < stored[number].at + _DEBOUNCE
            witness.require(not early, "promise 3", "a debounce ended early")

    def _stored(self):
        rows = (row for row in self.witness.store.events.rows.values() if row.new.name == "shop")
        return {json.loads(Event.FromString(it.new.body).payload.json)["number"]: it for it in rows}

    def _request(self, event):
        return self.request(
            f"event {event}",
            lambda client: client.publish(shop, event),
            lambda: event["number"] in self._stored(),
        )

    def _require(self, holds, problem):
        self.witness.require(holds, "promise 8", problem)
