"""Runs take one hook token in turn, while the answers that they got are sent again."""

import asyncio

from retoma import HookClosed, HookTaken, Signal, sleep, workflow
from retoma.v1.history_pb2 import Payload
from retoma.v1.run_service_pb2 import ApprovalsRequest, ResumeRequest
from tests.simulation.stories.story import Story

_TOKEN = "refund"

verdict = Signal("verdict", str)


@workflow
async def approval(questions: int, expires: float) -> list[str | None]:
    answers = []
    while len(answers) < questions:
        try:
            answers.append(await verdict.hook(_TOKEN, expires=expires).receive())
        except HookTaken:
            await sleep(1)
    return answers


class Approvals(Story):
    code = (approval,)

    async def play(self):
        self._answers = {}
        self._owners = asyncio.gather(*map(self._own, range(self.dice.randint(2, 3))))
        await asyncio.gather(self._owners, self._approve("ann"), self._approve("bob"))

    def check(self):
        seen = self._owners.result()
        for value, (answer, named_its_question) in self._answers.items():
            takers = [
                f"approval-{n}" for n, values in enumerate(seen) for it in values if it == value
            ]
            if answer.done:
                told = [answer.reply.run_id]
                problem = f"{answer.what} went to {told}, and was seen by {takers}"
                self.witness.require(takers == told, "promise 8", problem)
            else:
                closed = isinstance(answer.refusal, HookClosed) and len(takers) <= 1
                self.witness.require(closed, "promise 8", f"{answer.what}: {answer.refusal}")
                answer.check_refusal(final=named_its_question)

    async def _own(self, number):
        await self.pause(2)
        questions, expires = self.dice.choice([1, 1, 2]), self.dice.choice([1, 3, 5])
        run = await self.client.start(approval, questions, expires, id=f"approval-{number}")
        return await run.result()

    async def _approve(self, name):
        done = []
        for number in range(5):
            await self.pause(3)
            if done and self.dice.random() < 0.7:
                await self.dice.choice(done).repeat()
            elif not self._owners.done():
                answer = await self._answer(f"{name}-{number}")
                done += [answer] * await answer.send()

    async def _answer(self, value):
        """Half name the question that they saw, as the console does, and half only the token."""
        payload = Payload(json=f'"{value}"')
        request = ResumeRequest(token=_TOKEN, payload=payload, request_id=value)
        if self.dice.random() < 0.5:
            page = await self.client._connection.call("Approvals", ApprovalsRequest())
            request.since = next((it.since for it in page.approvals if it.token == _TOKEN), 0)
        answer = self.request(
            f"the answer {value}",
            lambda client: client._connection.call("Resume", request),
            lambda: payload.json in self.witness.accepted,
        )
        self._answers[value] = answer, bool(request.since)
        return answer
